"""Prefill on one server and decode on another give one server's bits."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from api import COMPLETIONS, ROUTES, cached_tokens, ids_of
from harness import GENERATE
from kinds import every_kind
from split import ASK, KV, alone, choices, prefill, pulled, wait_until_free, watch
from tiny_models import save_tiny
from uncached import fresh

# What travels is all of a prompt but its last token, so 17 tokens are exactly a block.
LENGTHS = [1, 2, 7, 16, 17, 18, 83]
CUDA = ["--device", os.environ.get("ROLLICK_TEST_DEVICE", "cuda-emulator")]
CUDA += ["--kv-cache-tokens", "512", "--max-num-batched-tokens", "128"]


@pytest.fixture
def server(kind):
    return kind.server


@pytest.fixture
def prefiller(kind):
    return kind.prefiller


@pytest.fixture
def decoder(kind):
    return kind.decoder


@pytest.fixture(autouse=True)
def no_block_stays_held(prefiller, decoder):
    yield
    wait_until_free(prefiller, decoder)


@pytest.fixture(scope="module")
def gpu_model(tmp_path_factory):
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2}
    return save_tiny(tmp_path_factory.mktemp("gpu"), head_dim=64, intermediate_size=128, **sizes)


@pytest.fixture(scope="module")
def gpus(start_kv, gpu_model):
    with start_kv(*CUDA, model=gpu_model) as first, start_kv(*CUDA, model=gpu_model) as second:
        yield first, second


def test_the_prefiller_answers_with_its_tokens_and_a_ticket(server, prefiller, decoder):
    body = fresh(40)
    reply = prefiller.ok(GENERATE, body | {KV: ASK})
    ticket = dict(reply[KV])
    (blocks,) = ticket.pop("remote_block_ids")
    assert len(set(blocks)) == 3
    assert len(bytes.fromhex(ticket.pop("remote_engine_id"))) == 16
    assert len(bytes.fromhex(ticket.pop("remote_request_id"))) == 16
    assert ticket == {
        "do_remote_prefill": True,
        "do_remote_decode": False,
        "remote_host": "127.0.0.2",
        "remote_port": int(prefiller.wait_for_log(r"KV transfers are at .*, port (\d+)")[1]),
        "tp_size": 1,
    }
    decoded = decoder.ok(GENERATE, body | {KV: reply[KV]})
    assert (decoded[KV], cached_tokens(decoded)) == (None, 39)
    assert decoded["choices"] == reply["choices"] == alone(server, body)


@pytest.mark.parametrize("tokens", LENGTHS)
@every_kind
def test_the_bits_are_those_of_one_server(server, prefiller, decoder, tokens):
    body, risen = prefill(prefiller, fresh(tokens, max_tokens=20)), watch(decoder)
    reply = decoder.ok(GENERATE, body)
    assert reply["choices"] == alone(server, body)
    assert (risen(), cached_tokens(reply)) == (pulled(tokens - 1), tokens - 1)


@pytest.mark.parametrize("tokens", LENGTHS)
def test_the_bits_are_those_of_one_gpu(gpus, tokens):
    (prefiller, decoder), body = gpus, fresh(tokens, max_tokens=3)
    whole, risen = prefiller.ok(GENERATE, body | {KV: ASK}), watch(decoder)
    assert choices(decoder, body | {KV: whole[KV]}) == whole["choices"]
    assert risen() == pulled(tokens - 1)
    wait_until_free(prefiller, decoder)


def test_a_cpu_does_not_take_a_gpus_kv(start_kv, gpus, gpu_model):
    with start_kv(model=gpu_model) as cpu:
        status, reply = cpu.post(prefill(gpus[0], fresh(5, max_tokens=1)))
        assert status == 500 and "differ in their back end" in reply["error"]["message"]
        wait_until_free(gpus[0], cpu)


def test_the_two_sides_need_one_precision(start_kv, prefiller):
    with start_kv("--precision", "fast") as first, start_kv("--precision", "fast") as second:
        body, risen = fresh(40, max_tokens=3), watch(second)
        whole = first.ok(GENERATE, body | {KV: ASK})
        assert choices(second, body | {KV: whole[KV]}) == whole["choices"]
        assert risen() == pulled(39)
        status, reply = second.post(prefill(prefiller, fresh(5, max_tokens=1)))
        assert status == 500 and "--precision" in reply["error"]["message"]
        wait_until_free(prefiller, first, second)


def test_either_server_takes_either_role(server, prefiller, decoder):
    body, risen = prefill(decoder, fresh(40)), watch(prefiller)
    assert choices(prefiller, body) == alone(server, body)
    assert risen() == pulled(39)


def test_the_parameters_work_in_extra_args_and_change_no_other(server, prefiller, decoder):
    body, risen = fresh(40, top_k=3, temperature=0.5), watch(decoder)

    def nested(params):
        return body | {"sampling_params": body["sampling_params"] | {"extra_args": {KV: params}}}

    ticket = prefiller.ok(GENERATE, nested(ASK))[KV]
    assert choices(decoder, nested(ticket)) == alone(server, body)
    assert risen() == pulled(39)


def test_with_no_sampling_params_both_sides_run_to_the_end_of_the_context(start_kv, tmp_path):
    # Nothing may stop the unseeded samples early.
    model = save_tiny(tmp_path, max_position_embeddings=60, eos_token_id=None)
    with start_kv(model=model) as first, start_kv(model=model) as second:
        body, risen = {"token_ids": [*range(20)]}, watch(second)
        reply = first.ok(GENERATE, body | {KV: ASK})
        for (choice,) in reply["choices"], choices(second, body | {KV: reply[KV]}):
            assert (len(choice["token_ids"]), choice["finish_reason"]) == (40, "length")
        assert risen() == pulled(19)


@pytest.mark.parametrize("route", ROUTES)
@every_kind
def test_every_route_decodes_whole_or_as_a_stream(server, prefiller, decoder, route):
    whole, streamed, risen = fresh(route=route), fresh(route=route), watch(decoder)
    reply = decoder.ok(route, prefill(prefiller, whole, route))
    assert (reply["choices"], reply[KV]) == (alone(server, whole, route), None)
    chunks = decoder.stream(route, prefill(prefiller, streamed, route))
    assert ids_of(chunks) == alone(server, streamed, route)[0]["token_ids"]
    assert risen() == pulled(2 * (reply["usage"]["prompt_tokens"] - 1), transfers=2)


def test_one_ticket_covers_a_list_of_prompts(server, prefiller, decoder):
    prompts = [fresh(tokens)["token_ids"] for tokens in (40, 1, 17)]
    body, risen = fresh(route=COMPLETIONS, n=2) | {"prompt": prompts}, watch(decoder)
    body = prefill(prefiller, body, COMPLETIONS)
    assert [len(blocks) for blocks in body[KV]["remote_block_ids"]] == [3, 0, 1]
    assert choices(decoder, body, COMPLETIONS) == alone(server, body, COMPLETIONS)
    assert risen() == pulled(39 + 16, transfers=2)


@every_kind
def test_three_samples_take_one_prefill_and_one_transfer(server, prefiller, decoder):
    def computed():
        metrics = prefiller.metrics()
        return metrics["vllm:prefix_cache_queries_total"] - metrics["vllm:prefix_cache_hits_total"]

    before, risen = computed(), watch(decoder)
    body = prefill(prefiller, fresh(40, n=3))
    assert computed() - before == 40
    assert choices(decoder, body) == alone(server, body)
    assert risen() == pulled(39)


@pytest.mark.parametrize("kind", ["dense", "mixture"], indirect=True)
def test_only_the_blocks_that_the_decoder_lacks_travel(server, prefiller, decoder):
    body = fresh(83)
    decoder.ok(GENERATE, body | {"token_ids": body["token_ids"][:33] + [300]})
    risen = watch(decoder)
    assert choices(decoder, prefill(prefiller, body)) == alone(server, body)
    assert risen() == pulled(82 - 32)


@every_kind
def test_a_crowded_decoder_uses_all_that_it_pulls(server, kind, prefiller):
    bodies = [prefill(prefiller, fresh(30 + 7 * i % 90, max_tokens=40)) for i in range(32)]
    with kind.start_kv("--kv-cache-tokens", "512") as decoder, ThreadPoolExecutor(32) as clients:
        replies = list(clients.map(lambda body: decoder.ok(GENERATE, body), bodies))
        wait_until_free(decoder)
    assert [reply["choices"] for reply in replies] == [alone(server, body) for body in bodies]
    assert list(map(cached_tokens, replies)) == [len(body["token_ids"]) - 1 for body in bodies]


@every_kind
def test_a_prompt_that_is_scored_is_computed_by_the_decoder(server, prefiller, decoder):
    body, risen = fresh(prompt_logprobs=0), watch(decoder)
    scores = decoder.ok(GENERATE, prefill(prefiller, body))["prompt_logprobs"]
    assert scores == server.ok(GENERATE, body)["prompt_logprobs"]
    assert risen() == {}


def test_the_log_reports_transfers_and_expiries(start_kv, prefiller):
    with start_kv("--kv-lease-seconds", "0.1") as both:
        both.ok(GENERATE, prefill(prefiller, fresh(161)))
        prefill(both, fresh())
        metrics = both.metrics()
        line = both.wait_for_log(
            r"KV transfers 1, mean (\S+) ms, P90 (\S+) ms, (\S+) MB each, (\S+) MB/s"
        )
        both.wait_for_log("1 KV leases expired")
    seconds, size = metrics["rollick:kv_transfer_seconds_sum"], 160 * 3 * 2 * 2 * 16 * 4
    assert metrics["rollick:kv_transfer_bytes_total"] == size
    milliseconds = f"{1e3 * seconds:.2f}"
    rate = f"{size / 1e6 / seconds:.0f}"
    assert line.groups() == (milliseconds, milliseconds, f"{size / 1e6:.2f}", rate)
