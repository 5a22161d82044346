"""Times a KV transfer between two servers against a bare TCP copy of as many bytes, in turns."""

import argparse
import contextlib
import functools
import multiprocessing
import random
import socket
import statistics
import time
from collections.abc import Iterator

import tests_path  # noqa: F401
from harness import GENERATE, LONG_PATIENCE, Server, serve
from split import prefill, watch

TOTALS = {"bytes": "rollick:kv_transfer_bytes_total", "seconds": "rollick:kv_transfer_seconds_sum"}


def transfer(prefiller: Server, decoder: Server, prompt: list[int]) -> tuple[int, float]:
    """Bytes and seconds. Only the first call prefills: later ones find the prompt cached."""
    body = prefill(prefiller, {"token_ids": prompt, "sampling_params": {"max_tokens": 1}})
    decoder.ok("/reset_prefix_cache", {})
    risen = watch(decoder, TOTALS)
    decoder.ok(GENERATE, body)
    if not (gains := risen()):
        raise RuntimeError("the decoder pulled nothing")
    return int(gains["bytes"]), gains["seconds"]


def touched(size: int) -> bytearray:
    """Memory whose pages are all there, and are not the shared page of zeros."""
    return bytearray(b"\1") * size


def send_on_demand(address: tuple[str, int], size: int) -> None:
    data = touched(size)
    with socket.create_connection(address) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while connection.recv(1):
            connection.sendall(data)


@contextlib.contextmanager
def sender(size: int) -> Iterator[socket.socket]:
    """A connection to another process, which answers each byte with `size` of them."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = multiprocessing.get_context("spawn").Process(
            target=send_on_demand, args=(listener.getsockname(), size), daemon=True
        )
        process.start()
        listener.settimeout(60)
        with listener.accept()[0] as connection:
            yield connection
        process.join()


def copy(connection: socket.socket, buffer: bytearray) -> float:
    """Seconds from the order to the last byte, as the decoder counts them."""
    rest, start = memoryview(buffer), time.perf_counter()
    connection.sendall(b"\1")
    while rest:
        if not (count := connection.recv_into(rest)):
            raise EOFError("the sender ended")
        rest = rest[count:]
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--binary", default="target/release/rollick")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--pairs", type=int, default=10)
    args = parser.parse_args()
    flags = ["--device", args.device, "--kv-cache-tokens", str(args.tokens + 64)]
    flags += ["--kv-port", "0", "--kv-load-failure-policy", "fail", "--enable-rl-control"]
    start = functools.partial(serve, program=[args.binary], patience=LONG_PATIENCE)
    # The prompt's last token does not travel.
    prompt = random.Random(0).choices(range(256), k=args.tokens + 1)
    with start(args.model, *flags) as prefiller, start(args.model, *flags) as decoder:
        size, cold = transfer(prefiller, decoder, prompt)
        megabytes, buffer, pulls, copies = size / 1e6, touched(size), [], []
        print(f"{args.tokens} tokens, {megabytes:.1f} MB")
        print(f"first transfer, into untouched memory: {megabytes / cold:.0f} MB/s", flush=True)
        with sender(size) as connection:
            copy(connection, buffer)
            for pair in range(args.pairs):
                # Each goes first in turn, so that a drifting machine favours neither.
                for bare in (True, False) if pair % 2 else (False, True):
                    if bare:
                        copies.append(megabytes / copy(connection, buffer))
                    else:
                        pulls.append(megabytes / transfer(prefiller, decoder, prompt)[1])
                print(f"transfer {pulls[-1]:.0f}, bare TCP {copies[-1]:.0f} MB/s", flush=True)
    median = statistics.median
    ratios = [pull / bare for pull, bare in zip(pulls, copies, strict=True)]
    low, high = min(ratios), max(ratios)
    print(f"medians: transfer {median(pulls):.0f}, bare TCP {median(copies):.0f} MB/s")
    print(f"transfer / bare TCP: median {median(ratios):.2f}, from {low:.2f} to {high:.2f}")


if __name__ == "__main__":
    main()
