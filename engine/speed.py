"""Timing a model, for `scanfold bench` and the benchmarks."""

import time
from typing import NamedTuple

import jax
import numpy as np

from scanfold.cache import State
from scanfold.engine.generate import generate
from scanfold.engine.sampling import Sampling
from scanfold.engine.step import init_state, step
from scanfold.layers import Model


class Case(NamedTuple):
    rows: int
    seen: int  # tokens in each row before the clock starts
    width: int  # tokens a row in each timed call
    calls: int

    @property
    def total(self) -> int:
        return self.rows * self.width * self.calls

    def tokens(self, vocab_size: int) -> tuple[np.ndarray, np.ndarray]:
        """Those already seen, and those of each call."""
        ids = np.random.default_rng(0).integers(vocab_size, size=(self.rows, self.seen + self.width))
        return ids[:, : self.seen], ids[:, self.seen :]


CASES = {"decode": Case(1, 16, 1, 64), "prefill 512": Case(1, 0, 512, 1)}


def _start(model: Model, case: Case, max_len: int) -> tuple[State, np.ndarray]:
    context, tokens = case.tokens(model.vocab_size)
    state = init_state(model, case.rows, max_len)
    return jax.block_until_ready(step(model, state, context, donate=True)[1] if case.seen else state), tokens


def in_generate(model: Model, case: Case, max_len: int) -> float:
    """Tokens a second in one call of `generate`. A prefill is timed up to its first new token."""
    state, tokens = _start(model, case, max_len)
    prompt, start = None if case.width == 1 else tokens, time.perf_counter()
    out = generate(model, state, prompt, None, case.calls, Sampling(temperature=0), stop=(), donate=True)
    jax.block_until_ready(out)
    return case.total / (time.perf_counter() - start)
