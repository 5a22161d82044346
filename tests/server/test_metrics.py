"""What the server tells its operator."""

import pytest
from api import ENDLESS, request, wait_for_samples
from harness import GENERATE, serve, wait_for
from prometheus_client import parser
from prometheus_client.openmetrics import parser as strict_parser

PROMPT = [*range(40)]


@pytest.mark.parametrize("parser", [parser, strict_parser], ids=["prometheus", "openmetrics"])
def test_prometheus_reads_the_counts_whatever_the_model_is_called(folder, parser):
    name = 'a "quoted"\nname\\", engine="1"} é'
    with serve(folder, "--served-model-name", name, "--kv-cache-tokens", "1600") as server:
        for _ in range(2):
            server.generate(PROMPT, n=2, max_tokens=3, ignore_eos=True)
        with server.send("/metrics") as connection:
            text = connection.getresponse().read().decode()
    samples = {}
    for family in parser.text_string_to_metric_families(text):
        for sample in family.samples:
            labels = dict(sample.labels)
            assert (labels.pop("model_name"), labels.pop("engine")) == (name, "0")
            samples[" ".join([sample.name.removeprefix("vllm:"), *labels.values()])] = sample.value
    expected = {
        "num_requests_running": 0,
        "num_requests_waiting": 0,
        # The prompt's blocks are only cached.
        "kv_cache_usage_perc": 0,
        "cache_config_info 16 100 1600": 1,
        "prompt_tokens_total": 80,
        "generation_tokens_total": 12,
        "num_preemptions_total": 0,
        # Each request looks the prompt up once, and the second finds all but its last token.
        "prefix_cache_queries_total": 2 * 40,
        "prefix_cache_hits_total": 39,
        "external_prefix_cache_hits_total": 0,
        "request_success_total length": 4,
        "request_success_total stop": 0,
        "time_to_first_token_seconds_count": 4,
        "inter_token_latency_seconds_count": 8,
        "e2e_request_latency_seconds_count": 4,
        "request_prompt_tokens_sum": 160,
        "request_generation_tokens_sum": 12,
    }
    assert {name: samples.get(name) for name in expected} == expected


def test_kv_use_counts_the_blocks_of_running_samples(start):
    body = request(GENERATE, **ENDLESS) | {"token_ids": PROMPT}
    # A draft would take blocks ahead of the tokens.
    flags = ("--kv-cache-tokens", "64000", "--speculation", "off")
    with start(*flags) as server, server.send(GENERATE, body):
        wait_for(lambda: server.metrics()["vllm:generation_tokens_total"])
        metrics = server.metrics()
    tokens = len(PROMPT) + metrics["vllm:generation_tokens_total"]
    assert metrics["vllm:kv_cache_usage_perc"] * 64000 == pytest.approx(tokens, abs=16)


def test_drafts_are_counted_as_vllm_counts_them(start):
    with start("--device", "cpu", "--speculation", "always") as server:
        server.generate(PROMPT, max_tokens=60, ignore_eos=True, seed=0)
        metrics = server.metrics()
    drafts, drafted, accepted = (
        metrics[f"vllm:spec_decode_num_{name}_total"]
        for name in ("drafts", "draft_tokens", "accepted_tokens")
    )
    name = "vllm:spec_decode_num_accepted_tokens_per_pos_total"
    by_position = [count for key, count in metrics.items() if key.startswith(name)]
    assert 0 < accepted == sum(by_position) <= drafted and max(by_position) <= drafts
    # Each step gives one token more than it accepts. The first and the last may have no draft.
    assert 58 <= drafts + accepted < metrics["vllm:generation_tokens_total"] == 60


def test_a_line_of_the_log_reports_the_work(narrow):
    body = request(GENERATE, **ENDLESS) | {"token_ids": PROMPT}
    narrow.generate(PROMPT, max_tokens=1)
    with narrow.send(GENERATE, body):
        wait_for_samples(narrow, 1, 0)
        with narrow.send(GENERATE, request(GENERATE, n=2)):
            line = narrow.wait_for_log(
                r"prompt (\S+) tokens/s, generation (\S+) tokens/s, running 1, waiting 2, "
                r"KV use (\S+)%, prefix hits (\S+)% local and 0.0% external"
            )
    # 80 tokens in no less than 10 s.
    assert 0 < float(line[1]) <= 8
    assert float(line[2]) > 0 and float(line[3]) > 0
    assert line[4] == f"{39 / 80:.1%}".removesuffix("%")
