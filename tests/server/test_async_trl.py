"""TRL's own asynchronous client and rollout worker, as its trainer drives them."""

import itertools

import numpy as np
import torch
from accelerate import Accelerator
from chat_models import EOS
from datasets import Dataset
from harness import PATIENCE, wait_for
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
from trl import AsyncGRPOConfig
from trl.generation.async_vllm_client import AsyncVLLMClient
from trl.trainer.async_grpo_trainer import (
    AsyncRolloutWorker,
    save_lora_adapter,
    select_adapter_sync,
)

TEMPERATURE = 0.7


def length(completion_ids, **_):
    return [float(sum(ids)) for ids in completion_ids]


def gap(model, sample):
    """The largest, with the trainer's logprobs normalized over the sampler's candidates."""
    ids, gaps = torch.tensor(sample.input_ids).long(), []
    with torch.no_grad():
        logits = model(ids[None]).logits[0] / TEMPERATURE
    masks = np.split(sample.sampling_mask, np.cumsum(sample.sampling_mask_counts))
    for at in np.flatnonzero(sample.completion_mask):
        logprob = logits[at - 1, ids[at]] - logits[at - 1, masks[at].tolist()].logsumexp(0)
        gaps.append(abs(logprob.item() - sample.old_log_probs[at]))
    return max(gaps)


def test_adapters_are_swapped_under_load_and_each_rollout_is_true_to_one(start, folder, tmp_path):
    lora = LoraConfig(r=4, target_modules="all-linear")
    with start("--trainer", "trl", "--enable-lora", "--max-model-len", "512") as server:
        config = AsyncGRPOConfig(
            output_dir=tmp_path,
            vllm_server_base_url=server.url,
            use_cpu=True,
            report_to="none",
            num_generations=2,
            max_concurrent_rollouts=8,
            max_completion_length=60,
            temperature=TEMPERATURE,
            top_k=20,
        )
        accelerator = Accelerator(cpu=True)
        client, policies = AsyncVLLMClient(server.url, PATIENCE), {}
        client.wait_for_server_ready()
        assert (client.get_world_size(), client.get_max_model_len()) == (1, 512)
        worker = AsyncRolloutWorker(
            config,
            model_name="tiny",
            lora_name="policy",
            dataset=Dataset.from_list([{"prompt": [{"role": "user", "content": "Hi"}]}]),
            reward_funcs=[length],
            processing_class=PreTrainedTokenizerFast.from_pretrained(folder),
            eos_token_ids=[EOS],
        )

        def publish(version):
            model = get_peft_model(AutoModelForCausalLM.from_pretrained(folder), lora).eval()
            torch.manual_seed(version)
            for name, parameter in model.named_parameters():
                if "lora_B" in name:
                    torch.nn.init.normal_(parameter, std=0.1)
            assert select_adapter_sync(client.get_server_info(), model, config)
            policies[version], saved = model, str(tmp_path / f"policy-v{version}")
            client.pause()
            save_lora_adapter(model, accelerator, "default", saved)
            if version > 1:
                # The worker has requests in the server throughout.
                wait_for(lambda: server.ok("/load")["server_load"])
            client.load_lora_adapter(f"policy-v{version}", saved)
            client.resume()
            worker.update_model_version(version)

        publish(1)
        worker.start()
        try:
            for version in (1, 2, 3):
                stream = iter(lambda: worker.rollout_buffer.get(timeout=PATIENCE), None)
                own = (each for each in stream if getattr(each, "model_version", 0) == version)
                for sample in itertools.islice(own, 4):
                    fitting = [
                        name for name, model in policies.items() if gap(model, sample) < 2e-3
                    ]
                    assert fitting == [version]
                publish(version + 1)
            client.unload_lora_adapter("policy-v1")
            worker.check_health(PATIENCE)
        finally:
            worker.stop()
        assert "policy-v1" not in [model["id"] for model in server.ok("/v1/models")["data"]]
        assert "has no effect" not in server.log
