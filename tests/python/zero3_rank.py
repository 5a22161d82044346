"""One of two ranks that train with the real ZeRO-3, and never call `sync_weights`."""

import os
import sys

import deepspeed
import torch
from deepspeed.runtime.rollout import HybridEngineRollout as Reference
from rollout_models import assert_same_batch, prompts, small_model, tokenizer

from rollick.deepspeed import HybridEngineRollout, RolloutRequest, SamplingConfig

rank = int(os.environ["RANK"])
torch.distributed.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
# Otherwise DeepSpeed spends a minute compiling a faster all-reduce.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

model = small_model(tie_word_embeddings=False)
config = {
    "train_micro_batch_size_per_gpu": 8,
    "zero_optimization": {
        "stage": 3,
        # Norms stay whole on each rank, and matrices do not.
        "stage3_param_persistence_threshold": 100,
        "reduce_bucket_size": 10_000,
    },
}
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
rollout = HybridEngineRollout(engine, tokenizer(), threads=1)
request = RolloutRequest(*prompts(seed=rank))
sampling = SamplingConfig(6, temperature=0)

fingerprints = set()
for step in range(3):
    assert model.lm_head.weight.numel() == 0
    # Rank 1 alone restarts its engine each time, which must not put the gathers out of step.
    if rank == 1:
        rollout.shutdown()
    batch = rollout.generate(request, sampling)
    assert model.lm_head.weight.numel() == 0, f"step {step} left the weights gathered"
    assert_same_batch(batch, Reference(engine, tokenizer()).generate(request, sampling))
    fingerprints.add(rollout.rollick_engine.fingerprint)
    # A step follows a rollout of ours directly, too.
    rollout.generate(request, sampling)
    engine.backward(engine(batch.input_ids, labels=batch.input_ids.flip(1)).loss)
    engine.step()

everyones = [None, None]
torch.distributed.all_gather_object(everyones, fingerprints)
assert len(fingerprints) == 3 and everyones[0] == everyones[1]
torch.distributed.destroy_process_group()
