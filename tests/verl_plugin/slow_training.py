"""verl's whole trainer, `main_ppo`, teaches a tiny model to write letters."""

import json
from pathlib import Path

import local_cluster
import pandas
import pytest
import torch
from chat_models import HERMES, save_chat
from verl.trainer.main_ppo import main

STEPS = 8
TEACHER = "distillation.teacher_models.teacher_model"
# Settings under `actor_rollout_ref`, then the others.
RUNS = {
    "sync": ([], ["trainer.n_gpus_per_node=2"]),
    "merged_lora": (["model.lora_rank=8", "model.lora.merge=True", "actor.optim.lr=2e-2"], []),
    "unmerged_lora": (["model.lora_rank=8", "actor.optim.lr=2e-2"], ["trainer.n_gpus_per_node=2"]),
    "teacher": (
        [],
        [
            "distillation.enabled=True",
            "distillation.nnodes=1",
            "distillation.n_gpus_per_node=1",
            "distillation.distillation_loss.distillation_loss_coef=0.01",
            f"{TEACHER}.model_path=${{actor_rollout_ref.model.path}}",
            f"{TEACHER}.inference.tensor_model_parallel_size=1",
            f"+{TEACHER}.inference.engine_kwargs.rollick.device=cpu",
        ],
    ),
    "colocate_async": ([], ["trainer.v1.trainer_mode=colocate_async"]),
    "separate_async": (
        ["rollout.nnodes=1", *local_cluster.THROUGH_A_FILE],
        [
            "trainer.v1.trainer_mode=separate_async",
            "trainer.v1.separate_async.parameter_sync_step=1",
        ],
    ),
}


@pytest.mark.parametrize("run", RUNS)
def test_grpo_raises_the_reward(run, tmp_path, monkeypatch):
    model, data, log = tmp_path / "model", tmp_path / "data.parquet", tmp_path / "log.jsonl"
    shape = {"model_type": "qwen3", "head_dim": 16, "vocab_size": 262, "tie_word_embeddings": True}
    save_chat(model, HERMES, dtype=torch.bfloat16, **shape)
    task = {"data_source": "letters", "reward_model": {"ground_truth": ""}}
    rows = [task | {"prompt": [{"role": "user", "content": f"say {i}"}]} for i in range(64)]
    pandas.DataFrame(rows).to_parquet(data)
    monkeypatch.setenv("VERL_FILE_LOGGER_PATH", str(log))
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    # verl sets this when it starts Ray itself.
    monkeypatch.setenv("TRANSFER_QUEUE_ENABLE", "1")
    actor = [
        f"model.path={model}",
        "rollout.n=8",
        "actor.ppo_mini_batch_size=4",
        "actor.optim.lr=3e-3",
    ]
    others = [
        "algorithm.adv_estimator=grpo",
        f"data.train_files={data}",
        f"data.val_files={data}",
        "data.val_max_samples=4",
        "data.train_batch_size=4",
        "data.max_prompt_length=40",
        "data.max_response_length=16",
        "data.dataloader_num_workers=0",
        "reward.num_workers=1",
        f"reward.custom_reward_function.path={Path(__file__).with_name('letters_reward.py')}",
        "trainer.device=cpu",
        "trainer.n_gpus_per_node=1",
        "trainer.logger=[file]",
        f"trainer.total_training_steps={STEPS}",
        f"trainer.default_local_dir={tmp_path}",
        "transfer_queue.backend.SimpleStorage.num_data_storage_units=1",
    ]
    with local_cluster.running(tmp_path, num_cpus=12):
        main(local_cluster.make_config(actor + RUNS[run][0], others + RUNS[run][1]))
    # The first line is the validation before training.
    steps = [json.loads(line)["data"] for line in log.read_text().splitlines()[1:]]
    rewards = [step["critic/score/mean"] for step in steps]
    gap = max(step["training/rollout_probs_diff_mean"] for step in steps)
    print(f"{run}: reward {rewards[0]:.2f} to {rewards[-1]:.2f}, worst mean gap {gap:.4f}")
    assert len(rewards) == STEPS and rewards[-1] > rewards[0] + 0.2
    if run == "teacher":
        # It has the student's first weights.
        losses = [step["actor/distillation/loss"] for step in steps]
        assert losses[0] < 0.01 < losses[-1]
    # The asynchronous trainers learn from older weights' samples.
    assert "async" in run or gap < 0.01
