"""Facts about the machine, from Linux."""

import os
import platform
import resource
import time
from pathlib import Path


def physical_cores() -> int:
    """Of those that this process may use: Rollick's default number of threads."""
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    paths = (Path(siblings.format(cpu)) for cpu in os.sched_getaffinity(0))
    return len({path.read_text() if path.exists() else path for path in paths})


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def others_seconds() -> float:
    """CPU time on our cores, less that of our finished children. Only differences have meaning."""
    ours, ticks = {f"cpu{cpu}" for cpu in os.sched_getaffinity(0)}, 0
    for name, *counts in map(str.split, Path("/proc/stat").read_text().splitlines()):
        if name in ours:
            user, nice, system, _idle, _waiting, _irq, _soft_irq, stolen = map(int, counts[:8])
            ticks += user + nice + system + stolen
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return ticks / os.sysconf("SC_CLK_TCK") - children.ru_utime - children.ru_stime


class Disturbance:
    """The share of our cores that other programs have taken since this was made."""

    def __init__(self) -> None:
        self._start, self._others = time.monotonic(), others_seconds()

    def share(self) -> float:
        # The kernel counts in ticks, which are too coarse for less than a second.
        seconds = max(time.monotonic() - self._start, 1)
        return max(others_seconds() - self._others, 0) / seconds / len(os.sched_getaffinity(0))
