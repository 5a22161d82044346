"""verl ships no platform for CPUs. This one lets its FSDP2 engine run on them, over gloo."""

import contextlib
import os

import torch
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import PlatformRegistry

# Without a file to meet at, a group of workers would listen on every interface.
if group := os.environ.get("WG_PREFIX"):
    os.environ["DIST_INIT_METHOD"] = f"file://{os.environ['ROLLICK_TEST_MEETING_FOLDER']}/{group}"

# verl calls these on any device module.
torch.cpu.empty_cache = lambda: None
for name in "memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved":
    setattr(torch.cpu, name, lambda: 0)


@PlatformRegistry.register(platform="cpu")
class PlatformCpu(PlatformCUDA):
    device_name = "cpu"
    device_module = torch.cpu

    def is_available(self):
        return True

    def current_device(self):
        return "cpu"

    def communication_backend_name(self):
        # verl asks just before it makes the group, in which it would name the CPU twice.
        if not torch.distributed.is_initialized():
            from verl.utils.distributed import initialize_global_process_group_ray

            initialize_global_process_group_ray(backend="gloo")
        return "gloo"

    def set_allocator_settings(self, settings):
        pass

    def nvtx_range(self, message):
        return contextlib.nullcontext()
