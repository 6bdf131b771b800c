"""What this machine can do at best, and how to time things on it."""

import time
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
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
