"""Each side runs in a process of its own, in turns with its peer, so that both see the same machine."""

import json
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

THREADS = 2


class Cost(NamedTuple):
    seconds: float
    megabytes: float | None = None


def command(*arguments):
    """The time and peak resident memory of a command. A child of this large process would start with its peak."""
    start = time.perf_counter()
    done = subprocess.run(["time", "-f", "%M", *map(str, arguments)], capture_output=True, text=True, check=False)
    seconds = time.perf_counter() - start
    assert done.returncode == 0, done.stderr
    return Cost(seconds, int(done.stderr.split()[-1]) * 1024 / 1e6)


def in_process(function, *arguments, python=sys.executable):
    """Calls "module:function" in a new Python, and returns its result; None if it fails there."""
    module, name = function.split(":")
    code = f"import json, sys; from bench.{module} import {name}; print(json.dumps({name}(*sys.argv[1:])))"
    done = subprocess.run([python, "-c", code, *map(str, arguments)], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        print(f"{function} did not run: {done.stderr.strip().splitlines()[-1][:200]}", file=sys.stderr)
        return None
    return json.loads(done.stdout.splitlines()[-1])


def peak_megabytes():
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def seconds_of(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def repeated(work, seconds=4):
    """The median time of `work` after two calls to warm up, and this process's peak memory."""
    work(), work()
    times = []
    while len(times) < 5 or sum(times) < seconds:
        times.append(seconds_of(work))
    return Cost(statistics.median(times), peak_megabytes())


def in_turns(*sides, rounds=3):
    """The median time and the largest memory of each side; None for one that does not run."""
    costs = zip(*([side() for side in sides] for _ in range(rounds)), strict=True)
    return [
        None if None in own else Cost(statistics.median(cost[0] for cost in own), own[0][1] and max(c[1] for c in own))
        for own in costs
    ]


def report(work, ours, peer=None, peer_name=""):
    def duration(cost):
        return f"{cost.seconds:.2f} s" if cost.seconds >= 1 else f"{1000 * cost.seconds:.3g} ms"

    def memory(cost):
        return f"{cost.megabytes:.0f} MB" if cost and cost.megabytes is not None else ""

    theirs = f"{peer_name} {duration(peer) if peer else 'does not run'}" if peer_name else ""
    ratio = f"{ours.seconds / peer.seconds:.2f}" if peer else ""
    print(f"| {work} | {duration(ours)} | {theirs} | {ratio} | {memory(ours)} | {memory(peer)} |", flush=True)
