"""Everything that a model has seen, as one immutable pytree."""

from __future__ import annotations

import enum
from typing import Any

import jax.numpy as jnp
from flax import struct
from jax import Array

from scanfold.cache.batch import static


class Error(enum.IntFlag):
    """The bits of `State.errors`. A row with any of them set stops advancing, and its logits are NaN."""

    OVERFLOW = 1  # more tokens than max_len
    BAD_TOKEN = 2  # an id outside the vocabulary, or nothing to sample from
    BAD_LENGTH = 4  # a length below 0 or above the width, or a rollback past the drafts
    EMPTY = 8  # asked to generate with no prompt


class State(struct.PyTreeNode):
    """A batch of sequences. Row b keeps its slotted state in slot b."""

    tokens: Array  # [rows, max_len], 0 past the length
    lengths: Array  # [rows]
    errors: Array  # [rows] bits of `Error`, 0 when all is well
    settled: Array  # [rows] tokens past this length are drafts, which can be rolled back
    edited: Array  # [rows] whether the row saw anything that its ids cannot rebuild
    hidden: Array  # [rows, drafts + 1, embed] a ring of the latest final hidden vectors
    table: Array  # [rows, pages a row], for every paged layer
    layers: tuple[Any, ...]  # one state for each block
    vocab_size: int = static()
    kernels: Any = static()  # those of the model that made it, for `sample`, which is given no model
    positions: int | None = static(default=None)  # how many the model has, if it learned them

    @property
    def batch(self) -> int:
        return self.tokens.shape[-2]

    @property
    def max_len(self) -> int:
        return self.tokens.shape[-1]

    @property
    def room(self) -> int:
        """The most tokens that a row can hold."""
        return min(self.max_len, self.positions or self.max_len)

    @property
    def drafts(self) -> int:
        return self.hidden.shape[-2] - 1

    @property
    def last_hidden(self) -> Array:
        """`[rows, embed]`: the vector that predicts each row's next token."""
        return self.hidden[jnp.arange(self.batch), (self.lengths - 1) % (self.drafts + 1)]

    def flag(self, rows: Array, error: Error) -> State:
        return self.replace(errors=self.errors | jnp.where(rows, int(error), 0).astype(jnp.int32))


def roll_back(state: State, lengths: Array) -> State:
    """Forget the drafts past `lengths [rows]`. No layer's state moves."""
    valid = (lengths >= state.settled) & (lengths <= state.lengths)
    lengths = jnp.where(valid, lengths, state.lengths).astype(jnp.int32)
    tokens = jnp.where(jnp.arange(state.max_len) < lengths[:, None], state.tokens, 0)
    return state.replace(lengths=lengths, tokens=tokens).flag(~valid, Error.BAD_LENGTH)
