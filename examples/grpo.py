"""Teaches a small model to name the next number, with TRL's GRPO and Rollick's rollouts."""

import argparse
import json
import random
import re
import time
from pathlib import Path
from typing import Any

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from rollick.trl import GAP_MAX, GAP_MEAN, Rollout

NUMBERS = range(100, 999)


def split(held_out: int, seed: int) -> tuple[Dataset, Dataset]:
    """Training and held-out questions. No number is in both."""
    numbers = random.Random(seed).sample(NUMBERS, len(NUMBERS))
    rows = [{"prompt": f"Q: What comes after {n}?\nA:", "answer": n + 1} for n in numbers]
    return Dataset.from_list(rows[held_out:]), Dataset.from_list(rows[:held_out])


def correct(completions: list[str], answer: list[int], **_: Any) -> list[float]:
    """1 for a completion that starts with the answer and no further digit, and otherwise 0."""
    pairs = zip(completions, answer, strict=True)
    return [float(bool(re.match(rf"\s*{number}(?![.,]?\d)", text))) for text, number in pairs]


def points(history: list[dict[str, float]], prefix: str) -> list[dict[str, float]]:
    names = {"reward": "reward", "gap_mean": GAP_MEAN, "gap_max": GAP_MAX}
    return [
        {"step": log["step"]} | {name: log[prefix + key] for name, key in names.items()}
        for log in history
        if prefix + "reward" in log
    ]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--temperature", type=float, default=0.7)
    parser.add_argument("--held-out", type=int, default=128, help="questions kept for evaluation")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, help="of the engine; torch reads OMP_NUM_THREADS")
    parser.add_argument("--output", type=Path, default=Path("target/grpo"), help="for curve.json")
    args = parser.parse_args(argv)

    start = time.monotonic()
    train, held_out = split(args.held_out, args.seed)
    config = GRPOConfig(
        output_dir=str(args.output),
        seed=args.seed,
        max_steps=args.steps,
        learning_rate=2e-5,
        temperature=args.temperature,
        max_completion_length=5,
        num_generations=8,
        per_device_train_batch_size=32,
        num_generations_eval=1,
        per_device_eval_batch_size=32,
        eval_on_start=True,
        eval_strategy="steps",
        eval_steps=max(1, args.steps // 3),
        logging_steps=1,
        # TRL's defaults suit a large model on a GPU.
        model_init_kwargs={"dtype": "float32"},
        bf16=False,
        activation_checkpointing=False,
        dataloader_pin_memory=False,
        save_strategy="no",
        report_to="none",
    )
    trainer = GRPOTrainer(
        args.model,
        correct,
        config,
        train_dataset=train,
        eval_dataset=held_out,
        rollout_func=Rollout(threads=args.threads),
    )
    trainer.train()

    seconds = time.monotonic() - start
    steps = points(trainer.state.log_history, "")
    evaluations = points(trainer.state.log_history, "eval_")
    curve = {"train": steps, "held_out": evaluations, "seconds": seconds}
    (args.output / "curve.json").write_text(json.dumps(curve, indent=1))
    print(f"held-out reward: {evaluations[0]['reward']:.3f} -> {evaluations[-1]['reward']:.3f}")
    print(f"largest mean gap: {max(point['gap_mean'] for point in steps + evaluations):.1e}")
    print(f"{seconds:.0f} s; the curve is in {args.output / 'curve.json'}")


if __name__ == "__main__":
    main()
