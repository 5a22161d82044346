"""Does the server's jobs in torch.distributed: joins trainers' groups, and receives weights."""

import json
import os
import threading
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from ._native import GroupJob, GroupJobs


@dataclass
class _Group:
    name: str
    timeout: timedelta
    device: str
    # torch's process group, once it has been joined.
    members: Any = None


class Receiver:
    """Imports torch only when the first job comes."""

    def __init__(self) -> None:
        self.jobs = GroupJobs()
        self._groups: dict[int, _Group] = {}
        self._lock = threading.Lock()
        threading.Thread(target=self._take_jobs, name="rollick-groups", daemon=True).start()

    def _take_jobs(self) -> None:
        while True:
            job = self.jobs.take()
            task = json.loads(job.task)
            if task["kind"] == "join":
                # Listed here, so that no later job can overtake that.
                device = f"cuda:{task['gpu']}" if task["membership"]["backend"] == "nccl" else "cpu"
                timeout = timedelta(seconds=task["seconds"])
                self._groups[task["serial"]] = _Group(task["membership"]["name"], timeout, device)
            # A thread for each, so that a silent sender does not keep the next one out.
            threading.Thread(target=self._do, args=(job, task), daemon=True).start()

    def _do(self, job: GroupJob, task: dict[str, Any]) -> None:
        try:
            if task["kind"] == "join":
                self._join(task["serial"], task["gpu"], **task["membership"])
            elif task["kind"] == "receive":
                self._receive(job, self._group(task["serial"]), task["tensors"])
            else:
                self._leave(task["serial"])
        except Exception as error:
            # torch may append a C++ stack.
            cause = str(error).partition("\n")[0]
            job.finish(f"{type(error).__name__}: {cause}")
        else:
            job.finish(None)

    def _group(self, serial: int) -> _Group:
        if group := self._groups.get(serial):
            return group
        raise RuntimeError("the server has left the group")

    def _join(
        self,
        serial: int,
        gpu: int,
        name: str,
        address: str,
        port: int,
        rank: int,
        world_size: int,
        backend: str,
    ) -> None:
        if backend == "nccl":
            # By default, a dead sender has NCCL's watchdog end this process.
            os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
            os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "1"
            # Without it, newer torch picks a GPU by the rank in the group.
            os.environ["LOCAL_RANK"] = str(gpu)
        import torch
        from torch.distributed import distributed_c10d as c10d

        group = self._group(serial)
        if backend == "nccl" and not torch.cuda.is_available():
            raise RuntimeError("the backend nccl needs a GPU, and torch finds none; use gloo")
        _use_device(group)
        # torch allows one group of a name.
        for earlier, other in self._groups.copy().items():
            if earlier < serial and other.name == name:
                self._leave(earlier)
        store = torch.distributed.TCPStore(address, port, world_size, False, group.timeout)
        self._group(serial)
        # Trainers make a second world, for which torch has no public call. The store's keys must
        # be those of the sender, which prefixes them once more than the helper does.
        members, _ = c10d._new_process_group_helper(
            world_size,
            rank,
            [],
            c10d.Backend(backend),
            torch.distributed.PrefixStore(name, store),
            group_name=name,
            timeout=group.timeout,
        )
        c10d._world.pg_group_ranks[members] = {rank: rank for rank in range(world_size)}
        with self._lock:
            group.members = members
            if serial not in self._groups:
                _destroy(group)
                raise RuntimeError("the server has left the group")

    def _receive(self, job: GroupJob, group: _Group, tensors: list[dict[str, Any]]) -> None:
        import torch

        _use_device(group)
        # One at a time, so that the device needs room only for the largest.
        for incoming in tensors:
            dtype = vars(torch).get(incoming["dtype"])
            if not isinstance(dtype, torch.dtype):
                raise ValueError(f"torch has no dtype {incoming['dtype']!r}")
            tensor = torch.empty(incoming["shape"], dtype=dtype, device=group.device)
            group.members.broadcast(tensor, 0).wait(group.timeout)
            if incoming["keep"]:
                job.keep(incoming["name"], tensor.cpu().__dlpack__())
            del tensor
        if group.device != "cpu":
            torch.cuda.empty_cache()

    def _leave(self, serial: int) -> None:
        with self._lock:
            if (group := self._groups.pop(serial, None)) and group.members is not None:
                _destroy(group)


def _use_device(group: _Group) -> None:
    """Each thread has a current device of its own."""
    import torch

    if group.device != "cpu":
        torch.cuda.set_device(group.device)


def _destroy(group: _Group) -> None:
    import torch

    if group.device != "cpu":
        # An orderly end would wait for a sender that may be dead.
        group.members.abort()
    torch.distributed.destroy_process_group(group.members)
