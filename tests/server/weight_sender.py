"""A trainer's rank 0, as a process of its own. It takes a command a line, and answers each."""

import json
import socket
import sys
from datetime import timedelta

import torch.distributed as dist
from harness import PATIENCE
from safetensors.torch import load_file
from torch.distributed import distributed_c10d as c10d

# Longer than any test waits, so that it cannot stand in for a server that hangs up.
TIMEOUT = timedelta(seconds=10 * PATIENCE)
listeners, groups = {}, {}


def listen(name):
    """Left to itself, torch's store would listen on every interface."""
    listeners[name] = socket.create_server(("127.0.0.1", 0))
    return listeners[name].getsockname()[1]


def join(name, size):
    """As slime does: a second world, under a store that is prefixed with its name."""
    if name in groups:
        dist.destroy_process_group(groups.pop(name))
    listener = listeners.pop(name)
    address = listener.getsockname()
    store = dist.TCPStore(*address, size, True, TIMEOUT, master_listen_fd=listener.detach())
    store, backend = dist.PrefixStore(name, store), dist.Backend("gloo")
    groups[name], _ = c10d._new_process_group_helper(
        size, 0, [], backend, store, group_name=name, timeout=TIMEOUT
    )
    c10d._world.pg_group_ranks[groups[name]] = dict(enumerate(range(size)))


def send(name, file, names):
    weights = load_file(file)
    for work in [dist.broadcast(weights[key], 0, groups[name], async_op=True) for key in names]:
        work.wait()


if __name__ == "__main__":
    for line in sys.stdin:
        command, *args = json.loads(line)
        print(
            json.dumps({"listen": listen, "join": join, "send": send}[command](*args)), flush=True
        )
