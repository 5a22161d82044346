"""Clients that play the router's part, and account for what becomes of each request."""

import contextlib
import http.client
import itertools
import json
import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from harness import GENERATE, events, wait_for
from split import ASK, KV

from soak import sglang
from soak.model import MOVING
from soak.node import Node
from soak.sample import Sample
from soak.workload import draw_request

CLIENTS = 8
# Marks a body that is to go by SGLang's route.
SGLANG = "sglang"
# A timeout is not among these: no fault excuses a hang. A kill may cut a chunk's JSON short.
BROKEN = (ConnectionError, http.client.HTTPException, EOFError, json.JSONDecodeError)


class Traffic:
    def __init__(self, nodes: list[Node], clients: int = CLIENTS) -> None:
        self.nodes, self.clients = nodes, clients
        self._forced: dict[str, Any] = {}
        self.samples: list[Sample] = []
        # One entry for each request, saying how it ended.
        self.outcomes: list[str] = []
        # More to count about the requests that were answered.
        self.notes: list[str] = []
        self._clients: list[Future[None]] = []
        self._stop = threading.Event()

    @contextlib.contextmanager
    def flowing(self, rng: random.Random) -> Iterator[None]:
        with ThreadPoolExecutor(self.clients) as pool:
            rngs = [random.Random(rng.getrandbits(64)) for _ in range(self.clients)]
            self._clients = [pool.submit(self._client, own) for own in rngs]
            try:
                yield
            finally:
                self._stop.set()
        for client in self._clients:
            client.result()

    def wait_for(self, condition: Callable[[], object]) -> None:
        """Also returns when a client fails, so that its error is seen."""
        wait_for(lambda: condition() or any(client.done() for client in self._clients))

    def let_pass(self, answers: int) -> None:
        goal = self.outcomes.count("answered") + answers
        self.wait_for(lambda: self.outcomes.count("answered") >= goal)

    @contextlib.contextmanager
    def crowding(self, model: str) -> Iterator[None]:
        """Inside, most of the requests in progress name that model, and all the new ones."""
        self._forced = {"model": model}
        self.let_pass(self.clients // 2)
        yield
        self._forced = {}

    def tally(self) -> Counter[str]:
        return Counter(self.outcomes + self.notes, requests=len(self.outcomes))

    def _client(self, rng: random.Random) -> None:
        while not self._stop.is_set():
            body = draw_request(rng) | self._forced
            # Roles change, so that the kills hit both and the survivor plays both.
            prefiller, decoder = rng.sample(self.nodes, 2)
            if rng.random() < 0.75:
                params = body["sampling_params"] | {"n": 1, "max_tokens": 1, "min_tokens": 0}
                ask = {"sampling_params": params, "stream": False, KV: ASK}
                body[KV] = self._request(rng, prefiller, body | ask, None).get(KV)
            else:
                body[SGLANG] = sglang.can_say(body) and rng.random() < 0.7
            self._request(rng, decoder, body, rng.choice([None] * 6 + ["abort", "leave"]))

    def _request(
        self, rng: random.Random, node: Node, body: dict[str, Any], whim: str | None
    ) -> dict[str, Any]:
        """Returns the whole reply, if there was one. Raises at an end that nothing explains."""
        params, began = body["sampling_params"], time.monotonic()
        by_sglang = body.pop(SGLANG, False)
        samples = [
            Sample(body["token_ids"], params | {"seed": params["seed"] + index})
            for index in range(params.get("n", 1))
        ]

        def expect(effect: str, seen: object) -> None:
            assert node.explains(effect, began), f"no fault of {node.name} {effect}: {seen}, {body}"

        reply: dict[str, Any] = {}
        try:
            outcome, reply = exchange(rng, node, body, whim, samples, by_sglang)
        except BROKEN as error:
            expect("disconnects", repr(error))
            outcome = "cut by a kill"
        meanings = node.meanings(began) if body["model"] == MOVING else {body["model"]}
        unloaded = body["model"] == MOVING and None in meanings
        for sample in samples:
            # An unloaded name must not fall back on the base.
            sample.adapters = list(meanings - {None} if unloaded else meanings)
        if outcome == "refused for its adapter":
            assert unloaded, f"{node.name} had that adapter: {reply}, {body}"
        elif outcome == "refused":
            expect("refuses", reply)
            time.sleep(0.02)
        elif outcome == "answered":
            assert all(sample.ending for sample in samples), f"a sample was lost: {body}"
            if any(sample.aborted for sample in samples):
                outcome = "aborted by id" if whim == "abort" else "aborted by a pause"
            if outcome == "aborted by a pause":
                expect("aborts", samples)
        if any(len(sample.spans) > 1 for sample in samples):
            expect("splits", samples)
        self.samples.extend(sample for sample in samples if sample.ids or sample.ending)
        self.outcomes.append(outcome)
        if outcome == "answered":
            self.notes += ["answered on /generate"] * by_sglang
            self.notes += ["answered across an unload"] * (unloaded and node.adapter is None)
        return reply


def exchange(
    rng: random.Random,
    node: Node,
    body: dict[str, Any],
    whim: str | None,
    samples: list[Sample],
    by_sglang: bool,
) -> tuple[str, dict[str, Any]]:
    """Sends a request, acts on the whim part of the way through, and fills in the samples."""
    server = node.server

    def abort() -> None:
        if by_sglang:
            server.ok("/abort_request", {"rid": body["request_id"]})
        else:
            server.ok("/inference/v1/abort_requests", {"request_ids": [body["request_id"]]})

    def take(reply: dict[str, Any]) -> None:
        assert "error" not in reply, f"{reply}, {body}"
        for choice in sglang.choices(reply, samples) if by_sglang else reply["choices"]:
            samples[choice["index"]].extend(choice)

    route, sent = ("/generate", sglang.request(body)) if by_sglang else (GENERATE, body)
    with server.send(route, sent) as connection:
        early = whim is not None and (not body["stream"] or rng.random() < 0.3)
        if early:
            time.sleep(rng.uniform(0, 0.03))
            if whim == "leave":
                return "left", {}
            abort()
        with connection.getresponse() as response:
            if response.status == 503:
                return "refused", json.load(response)
            if not body["stream"] or response.status != 200:
                reply = json.load(response)
                if response.status != 200 and reply["error"]["param"] in ("model", "lora_path"):
                    return "refused for its adapter", reply
                take(reply)
                return "answered", reply
            chunks = events(response)
            for chunk in itertools.islice(chunks, rng.randint(1, 10)):
                take(chunk)
            if whim == "leave":
                return "left", {}
            if whim == "abort":
                abort()
            for chunk in chunks:
                take(chunk)
            return "answered", {}
