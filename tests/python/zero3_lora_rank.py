"""One of two ranks that train an adapter with the real ZeRO-3."""

import copy
import os
import sys

import deepspeed
import peft
import torch
from rollout_models import prompts, small_model

from rollick import Engine, base_of

rank = int(os.environ["RANK"])
torch.distributed.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
# Otherwise DeepSpeed spends a minute compiling a faster all-reduce.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
model = peft.get_peft_model(small_model(), lora)
plain = copy.deepcopy(model)
zero = {"stage": 3, "stage3_param_persistence_threshold": 100, "reduce_bucket_size": 10_000}
config = {"train_micro_batch_size_per_gpu": 8, "zero_optimization": zero}
trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
optimizer = torch.optim.AdamW(trained, lr=0.01)
trainer, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
ids = prompts(seed=rank)[0]

with Engine.from_transformers(base_of(trainer), threads=1, enable_lora=True) as engine:
    first = engine.load_adapter("policy", trainer)
    assert first == engine.load_adapter("plain", plain)
    trainer.backward(trainer(ids, labels=ids.flip(1)).loss)
    trainer.step()
    assert engine.load_adapter("policy", trainer) != first
    assert not any(parameter.numel() for parameter in trained), "the factors were left gathered"
    actual = torch.tensor([one.logprobs for one in engine.score(ids, adapter="policy")])
with torch.no_grad():
    expected = trainer(ids).logits.log_softmax(-1)[:, :-1].gather(-1, ids[:, 1:, None])[..., 0]
torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)
torch.distributed.destroy_process_group()
