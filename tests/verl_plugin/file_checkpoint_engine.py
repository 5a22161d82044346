"""verl's checkpoint engines need GPUs. This one goes through a file, from one trainer worker."""

import asyncio
import os
from pathlib import Path

import torch
from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry


@CheckpointEngineRegistry.register("file")
class FileCheckpointEngine(CheckpointEngine):
    def __init__(self, bucket_size, is_master=False):
        self.path = Path(os.environ["ROLLICK_TEST_MEETING_FOLDER"], "weights.pt")

    def prepare(self):
        self.path.unlink(missing_ok=True)

    @classmethod
    def build_topology(cls, *sizes):
        return {}, {}

    def init_process_group(self):
        pass

    def finalize(self):
        pass

    async def send_weights(self, weights, global_steps=None):
        torch.save(dict(weights), self.path.with_suffix(".part"))
        self.path.with_suffix(".part").rename(self.path)

    async def receive_weights(self, global_steps=None):
        while not self.path.exists():
            await asyncio.sleep(0.01)
        for name, tensor in torch.load(self.path).items():
            buffer = tensor.clone()
            yield name, buffer
            # The real engines reuse theirs.
            buffer.fill_(torch.nan)
