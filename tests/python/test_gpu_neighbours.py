"""A trainer's threads share the GPU's context with the engine. Only a driver can show a clash."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file
from tiny_models import save_tiny

from rollick import Engine

DEVICE = os.environ.get("ROLLICK_TEST_DEVICE", "cuda-emulator")

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(DEVICE.startswith("cuda-emulator"), reason="it needs a GPU"),
]


def live_a_life(folder):
    """Starts, sleeps, wakes and updates, which between them allocate, free and build graphs."""

    def logprobs():
        [output] = engine.generate([range(3, 20)], seed=1, max_tokens=9, ignore_eos=True)
        return output.completions[0].logprobs

    with Engine(folder, device=DEVICE, kv_cache_tokens=2048, max_num_seqs=4) as engine:
        first = logprobs()
        engine.sleep(1)
        engine.wake_up()
        engine.update_weights(load_file(folder / "model.safetensors"))
        assert logprobs() == first and engine.stats.graph_steps


def test_a_trainer_may_synchronize_meanwhile(tmp_path):
    done = threading.Event()

    def synchronize():
        while not done.is_set():
            torch.cuda.synchronize(DEVICE)

    with ThreadPoolExecutor() as pool:
        trainer = pool.submit(synchronize)
        try:
            live_a_life(save_tiny(tmp_path, head_dim=64))
        finally:
            done.set()
        trainer.result()


def test_a_trainer_may_capture_a_graph_meanwhile(tmp_path):
    folder, graph = save_tiny(tmp_path, head_dim=64), torch.cuda.CUDAGraph()
    count = torch.zeros(1, device=DEVICE)
    with ThreadPoolExecutor() as pool, torch.cuda.device(count.device), torch.cuda.graph(graph):
        count += 1
        pool.submit(live_a_life, folder).result()
        count += 1
    graph.replay()
    assert count.item() == 2
