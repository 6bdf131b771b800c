"""What this machine can do at best, and how to time things on it."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np

K = TypeVar("K", bound=Hashable)


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def best_of(runs: dict[K, Callable[[], float]], rounds: int) -> dict[K, float]:
    """Each run's best figure. They take turns, so that a slow minute is not charged to one of them."""
    best = dict.fromkeys(runs, 0.0)
    for _ in range(rounds):
        for name, run in runs.items():
            time.sleep(0.05)  # lets the last run's threads stop spinning
            best[name] = max(best[name], run())
    return best


def bandwidth(threads: int) -> float:
    """Bytes a second that so many threads read from 2 GB: the better of a plain scan and BLAS's vector product."""
    blocks = [np.ones((2**17 // threads, 4096), np.float32) for _ in range(threads)]
    vector = np.ones(4096, np.float32)
    with ThreadPoolExecutor(threads) as pool:
        runs = [lambda: list(pool.map(np.max, blocks)), lambda: [block @ vector for block in blocks]]
        return sum(block.nbytes for block in blocks) / min(seconds(run) for run in runs for _ in range(5))


def arithmetic(threads: int) -> dict[str, float]:
    """Operations a second on so many cores at once, by the type of the operands."""
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(threads) as pool:
        program = Path(folder, "peak")
        subprocess.run(["cc", "-O2", "-march=native", Path(__file__).with_name("peak.c"), "-o", program], check=True)
        rounds = [list(pool.map(lambda _: subprocess.check_output(program).split(), range(threads))) for _ in range(3)]
    return dict(zip(("float32", "bfloat16", "int8"), np.array(rounds, float).sum(axis=1).max(axis=0), strict=True))


PRINT_PEAK = """
import resource, sys
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


def peak_memory(program: str, *arguments: str) -> list[float]:
    """The most bytes that a fresh process held, and then the numbers that it printed."""
    # Through a shell that forks, because a direct child would inherit this process's own peak.
    command = ["sh", "-c", '"$@"; exit $?', "sh", sys.executable, "-c", program + PRINT_PEAK, *arguments]
    *numbers, peak = map(float, subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.split())
    return [peak, *numbers]
