"""Updates through DLPack, pausing and sleeping."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from harness import PATIENCE, wait_for
from safetensors.torch import load_file, save_file
from tiny_models import save_tiny

from rollick import Engine, EngineError, WeightSpan
from rollick._tensors import import_tensors

NORM = "model.norm.weight"


def sample(engine):
    [output] = engine.generate([range(3, 40)], n=2, seed=1, max_tokens=6, ignore_eos=True)
    return [(completion.token_ids, completion.logprobs) for completion in output.completions]


def stepped(folder):
    return {name: w * 1.25 for name, w in load_file(folder / "model.safetensors").items()}


class OnGpu:
    """Gives its values only as a copy on the host."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack_device__(self):
        return (2, 0)

    def __dlpack__(self, *, max_version, dl_device, copy):
        assert dl_device == (1, 0) and copy
        return self.tensor.__dlpack__(max_version=max_version, dl_device=dl_device, copy=copy)


def through_one_buffer(weights):
    buffer = torch.empty(max(weight.numel() for weight in weights.values()))
    for name, weight in weights.items():
        yield name, buffer[: weight.numel()].view_as(weight).copy_(weight)
    buffer.fill_(torch.nan)


def each(convert):
    return lambda weights: {name: convert(weight) for name, weight in weights.items()}


SOURCES = {
    "mapping": dict,
    "pairs": lambda weights: list(weights.items()),
    "reused buffer": through_one_buffer,
    "parameters": each(torch.nn.Parameter),
    "transposed": each(lambda weight: weight.t().contiguous().t()),
    "sliced": each(lambda weight: torch.cat([weight * 0, weight], -1)[..., weight.shape[-1] :]),
    "reversed numpy": each(lambda weight: weight.numpy()[::-1].copy()[::-1]),
    "read-only numpy": each(lambda weight: np.broadcast_to(weight.numpy(), weight.shape)),
    "gpu": each(OnGpu),
}


@pytest.mark.parametrize(
    ("source", "dtype"),
    [(source, torch.float32) for source in SOURCES]
    + [("transposed", torch.bfloat16), ("mapping", torch.float16)],
)
def test_an_update_equals_a_fresh_engine(tmp_path, source, dtype):
    weights = stepped(save_tiny(tmp_path, dtype=dtype))
    with Engine(tmp_path, threads=1) as engine:
        before = sample(engine)
        engine.update_weights(SOURCES[source](weights))
        save_file(weights, tmp_path / "new")
        (tmp_path / "new").replace(tmp_path / "model.safetensors")
        with Engine(tmp_path, threads=1) as fresh:
            assert sample(engine) == sample(fresh) != before
            assert engine.fingerprint == engine.weight_version == fresh.fingerprint


def test_only_an_iterators_tensors_are_copied(engine):
    def shares_memory(wrap):
        array = np.ones(96, np.float32)
        tensors = import_tensors(wrap([(NORM, array)]))
        alive = weakref.ref(array)
        del array
        return len(tensors) == 1 and alive() is not None

    assert shares_memory(dict) and shares_memory(list) and not shares_memory(iter)

    weights = {NORM: np.ones(96, np.float32)}
    engine.update_weights(weights)
    alive = weakref.ref(weights.pop(NORM))
    assert alive() is None


@pytest.mark.parametrize(
    ("name", "tensor", "error"),
    [
        (NORM, torch.ones(96, dtype=torch.float64), TypeError),
        (NORM, torch.ones(96, dtype=torch.int32), TypeError),
        (NORM, [1.0] * 96, TypeError),
        (NORM, torch.ones(96, device="meta"), ValueError),
        (NORM, torch.ones(96).to_sparse(), ValueError),
        (NORM, torch.ones(95), ValueError),
        (NORM, torch.ones(0), ValueError),
        (NORM, torch.tensor(1.0), ValueError),
        (NORM, torch.full([96], torch.nan), ValueError),
        ("model.no_such.weight", torch.ones(96), ValueError),
    ],
)
def test_a_bad_tensor_is_named_and_nothing_changes(engine, folder, name, tensor, error):
    before = sample(engine)
    with pytest.raises(error, match=name):
        engine.update_weights(stepped(folder) | {name: tensor}, version="bad")
    assert (sample(engine), engine.weight_version) == (before, "default")


def test_bad_arguments(engine):
    with pytest.raises(TypeError, match="not str"):
        engine.update_weights("a/folder")
    with pytest.raises(TypeError, match="item 0"):
        engine.update_weights([torch.ones(2)])
    with pytest.raises(ValueError, match="later"):
        engine.pause("later")
    with pytest.raises(ValueError, match="level"):
        engine.sleep(3)


def test_a_kept_request_spans_versions(folder):
    with ThreadPoolExecutor() as pool, Engine(folder, threads=1, weight_version="0") as engine:
        running = pool.submit(engine.generate, [[5]], ignore_eos=True)
        wait_for(lambda: engine.stats.generated_tokens)
        engine.pause("keep")
        assert engine.is_paused
        engine.update_weights(stepped(folder), version="1")
        cut = engine.stats.generated_tokens
        engine.resume()
        wait_for(lambda: engine.stats.generated_tokens > cut)
        engine.pause()
        [completion] = running.result(PATIENCE)[0].completions
        assert (completion.finish_reason, engine.weight_version) == ("abort", "1")
        end = len(completion.token_ids)
        assert completion.weight_versions == [WeightSpan("0", 0, cut), WeightSpan("1", cut, end)]


def test_sleep_and_wake(engine, folder):
    before = sample(engine)
    engine.sleep()
    assert engine.is_sleeping
    with pytest.raises(EngineError, match="asleep"):
        sample(engine)
    engine.wake_up()
    assert not engine.is_sleeping and sample(engine) == before
    engine.sleep(2)
    engine.wake_up()
    engine.update_weights(load_file(folder / "model.safetensors"))
    assert sample(engine) == before


def test_logits_that_overflow_fail_only_their_call(engine, folder):
    engine.update_weights({NORM: torch.full([96], 3e38)})
    with pytest.raises(EngineError, match="prompt 0: .*not finite"):
        sample(engine)
    engine.update_weights(stepped(folder))
    assert len(sample(engine)) == 2
