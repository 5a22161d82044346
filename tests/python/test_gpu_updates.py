"""Updates from tensors on the engine's GPU: on the emulator, or on `ROLLICK_TEST_DEVICE`.

The emulator's memory is the host's, so there a tensor of torch's is only labelled as on a GPU, and
torch's calls to CUDA are stand-ins. The order of streams can show only on a GPU.
"""

import contextlib
import ctypes
import os
import weakref

import pytest
import torch
from safetensors.torch import load_file
from tiny_models import HYBRID, MIXTURE, save_tiny
from transformers import AutoModelForCausalLM

from rollick import Engine, _gpu_update

DEVICE = os.environ.get("ROLLICK_TEST_DEVICE", "cuda-emulator")
EMULATED = DEVICE.startswith("cuda-emulator")
# DLPack's names for CUDA, and for the emulator among its devices.
CUDA, EMULATOR = 2, 2**31 - 1
NORM, EMBEDDING = "model.norm.weight", "model.embed_tokens.weight"
MODELS = {"dense": {"attention_bias": True}, "mixture": MIXTURE, "hybrid": HYBRID}

only_emulated = pytest.mark.skipif(not EMULATED, reason="it needs the emulator's stand-ins")


def labelled_capsule(tensor, device):
    capsule = tensor.__dlpack__(max_version=(1, 0))
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    # In a DLManagedTensorVersioned, the device follows a header of 32 bytes and the data's address.
    (ctypes.c_int32 * 2).from_address(pointer_of(capsule, b"dltensor_versioned") + 40)[:] = device
    return capsule


class Labelled(torch.Tensor):
    """Torch's operations keep the class, as they would keep the device."""

    def __dlpack_device__(self):
        return (CUDA, EMULATOR)

    def __dlpack__(self, *, stream, max_version):
        return labelled_capsule(self.as_subclass(torch.Tensor), (CUDA, EMULATOR))

    def cpu(self):
        return self.as_subclass(torch.Tensor).clone()


class Foreign:
    """Another library's tensor, which notes the streams that it is asked to make wait."""

    def __init__(self, tensor, gpu=EMULATOR):
        self.tensor, self.gpu, self.streams = tensor, gpu, []

    def __dlpack_device__(self):
        return (CUDA, self.gpu)

    def __dlpack__(self, *, max_version, stream=None, dl_device=None, copy=None):
        if dl_device == (1, 0):
            return self.tensor.clone().__dlpack__(max_version=max_version)
        self.streams.append(stream)
        return labelled_capsule(self.tensor, (CUDA, self.gpu))


def to_gpu(tensor):
    return tensor.as_subclass(Labelled) if EMULATED else tensor.to(DEVICE)


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    if EMULATED:
        monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (1 << 30, 1 << 30))


@pytest.fixture
def via_host(monkeypatch):
    """The names of the tensors that reached the engine in host memory."""
    names, on_host = [], _gpu_update.on_host

    def noted(name, tensor, stage):
        names.append(name)
        return on_host(name, tensor, stage)

    monkeypatch.setattr(_gpu_update, "on_host", noted)
    return names


@pytest.fixture(scope="module", params=MODELS)
def folder(request, tmp_path_factory):
    config = MODELS[request.param] | {"head_dim": 64, "tie_word_embeddings": True}
    return save_tiny(tmp_path_factory.mktemp(request.param), **config)


def start(folder, **settings):
    sizes = {"kv_cache_tokens": 2048, "max_num_batched_tokens": 64, "max_num_seqs": 2}
    return Engine(folder, device=DEVICE, threads=1, **sizes, **settings)


@pytest.fixture
def engine(folder):
    with start(folder) as engine:
        yield engine


def state(engine):
    [output] = engine.generate([range(3, 20)], seed=1, max_tokens=3, ignore_eos=True)
    return engine.fingerprint, output.completions[0].token_ids, output.completions[0].logprobs


def stepped(folder, dtype=torch.float32):
    weights = load_file(folder / "model.safetensors")
    return {name: (weight * 1.25).to(dtype) for name, weight in weights.items()}


def assert_has(engine, folder, weights):
    with start(folder, weights=weights) as fresh:
        assert state(engine) == state(fresh)


def each(convert):
    return lambda weights: {name: convert(weight) for name, weight in weights.items()}


def through_one_buffer(weights):
    buffer = to_gpu(torch.empty(max(weight.numel() for weight in weights.values())))
    for name, weight in weights.items():
        yield name, buffer[: weight.numel()].view_as(weight).copy_(weight)
    buffer.fill_(torch.nan)


def after_one_value(weight):
    return to_gpu(torch.cat([weight.new_zeros(1), weight.flatten()]))[1:].view_as(weight)


SOURCES = {
    "mapping": each(to_gpu),
    "parameters": each(lambda weight: torch.nn.Parameter(to_gpu(weight))),
    "reused buffer": through_one_buffer,
    "transposed": each(
        lambda weight: to_gpu(weight).mT.contiguous().mT if weight.ndim > 1 else to_gpu(weight)
    ),
    "in a flat buffer": each(after_one_value),
}


@pytest.mark.parametrize(
    ("source", "dtype"),
    [(source, torch.float32) for source in SOURCES]
    + [("in a flat buffer", torch.bfloat16), ("mapping", torch.float16)],
)
def test_an_update_stays_on_the_gpu_and_equals_a_fresh_engine(
    engine, folder, via_host, source, dtype
):
    weights = stepped(folder, dtype)
    engine.update_weights(SOURCES[source](weights))
    assert via_host == []
    assert_has(engine, folder, weights)


def live_model(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    for module in model.modules():
        for name, parameter in module._parameters.items():
            if parameter is not None:
                module._parameters[name] = torch.nn.Parameter(to_gpu(parameter.detach() * 1.25))
    model.tie_weights()
    return model


@pytest.mark.parametrize("level", [1, 2])
def test_a_model_updates_a_sleeping_engine(engine, folder, via_host, level):
    engine.sleep(level)
    engine.update_weights(live_model(folder))
    assert engine.is_sleeping and via_host == []
    engine.wake_up()
    assert_has(engine, folder, stepped(folder))


@only_emulated
def test_copies_take_half_of_what_is_free_and_the_rest_go_through_the_host(
    engine, folder, via_host, monkeypatch
):
    weights = stepped(folder)
    total = sum(weight.nbytes for weight in weights.values())
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: ((64 << 20) + total, 1 << 30))
    engine.update_weights(through_one_buffer(weights))
    assert total / 2 <= sum(weights[name].nbytes for name in via_host) < total
    assert_has(engine, folder, weights)

    # A model's own parameters need no room, and torch's cache is emptied for the engine's share.
    via_host.clear()
    emptied = []
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (0, 1 << 30))
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(True))
    engine.update_weights(live_model(folder))
    assert (via_host, emptied) == ([], [True])


@only_emulated
def test_merged_lora_is_a_copy_that_needs_room(folder, via_host, monkeypatch):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    model = get_peft_model(live_model(folder), config)
    with start(folder) as engine, start(folder, weights=model) as fresh:
        engine.update_weights(model)
        assert via_host == [] and state(engine) == state(fresh)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (0, 1 << 30))
        engine.update_weights(model)
        assert via_host and all("q_proj.weight" in name for name in via_host)
        assert state(engine) == state(fresh)


@only_emulated
def test_another_library_gets_the_stream_and_odd_tensors_go_through_the_host(
    engine, folder, via_host
):
    weights = stepped(folder)
    given = each(Foreign)(weights)
    strided, elsewhere, plain = [name for name in weights if name.endswith("proj.weight")][:3]
    given[strided] = Foreign(weights[strided].T.contiguous().T)
    given[elsewhere] = Foreign(weights[elsewhere], gpu=0)
    given[plain] = weights[plain]
    engine.update_weights(given)
    assert via_host == [strided, elsewhere, plain]
    assert given[NORM].streams == [engine._native.intake().stream]
    assert_has(engine, folder, weights)


@only_emulated
def test_a_tensor_lives_until_the_update_is_done_and_no_longer(engine, folder):
    weights, alive = stepped(folder), []

    class Fleeting(Foreign):
        def __dlpack__(self, **options):
            array = self.tensor.numpy().copy()
            alive.append(weakref.ref(array))
            return labelled_capsule(array, (CUDA, EMULATOR))

    engine.update_weights(each(Fleeting)(weights))
    assert len(alive) == len(weights) and not any(array() is not None for array in alive)
    assert_has(engine, folder, weights)


@pytest.mark.parametrize(
    ("name", "spoil", "error", "words"),
    [
        (NORM, lambda weight: weight / 0, ValueError, "holds a NaN or an infinity"),
        (NORM, lambda weight: weight[1:], ValueError, "has shape"),
        (NORM, lambda weight: weight[:0], ValueError, "has shape"),
        (NORM, lambda weight: weight.double(), TypeError, "64-bit floats"),
        ("lm_head.weight", lambda weight: weight * 2, ValueError, "to which it is tied"),
    ],
)
def test_a_bad_tensor_is_named_and_nothing_changes(engine, folder, name, spoil, error, words):
    before, weights = state(engine), stepped(folder)
    weights[name] = spoil(weights.get(name, weights[EMBEDDING]))
    with pytest.raises(error, match=f"{name}.*{words}"):
        engine.update_weights(each(to_gpu)(weights), version="bad")
    assert (state(engine), engine.weight_version) == (before, "default")


@pytest.mark.gpu
@pytest.mark.skipif(EMULATED, reason="it needs a GPU")
def test_an_update_waits_for_the_work_that_torch_has_queued(engine, folder):
    weights = stepped(folder)
    sources = each(to_gpu)(weights)
    given = each(lambda weight: torch.full_like(weight, torch.nan))(sources)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(2_000_000_000)
        for name, weight in given.items():
            weight.copy_(sources[name])
        engine.update_weights(given)
    assert_has(engine, folder, weights)
