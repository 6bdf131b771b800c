"""The one path through a model: prefill, decode and append are all this step."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from scanfold.cache import Batch, Error, Rows, Size, State
from scanfold.cache.batch import where
from scanfold.cache.checks import is_traced, peek
from scanfold.cache.names import nbytes
from scanfold.cache.pages import claim
from scanfold.cache.ring import keep_latest
from scanfold.cache.rows import layout
from scanfold.cache.taps import Capture, Edit, Taps
from scanfold.engine.budget import check_fits
from scanfold.engine.host import jit_with_state, whole_number
from scanfold.engine.inputs import Prompt, Tokens, check_room, pieces, read_embeddings, read_prompt
from scanfold.engine.models.mesh import one_share
from scanfold.layers import Model


def pool_pages(cache_tokens: int | None, page_size: int) -> int | None:
    return None if cache_tokens is None else -(-whole_number("cache_tokens", cache_tokens, 1) // page_size)


def init_state(
    model: Model,
    batch: int = 1,
    max_len: int = 1024,
    *,
    page_size: int = 16,
    drafts: int = 0,
    cache_tokens: int | None = None,
) -> State:
    """An empty state for `batch` rows of up to `max_len` tokens.

    Args:
        drafts: the room for unsettled tokens.
        cache_tokens: a fixed size for the pool of pages, which forks keep. A row that finds it empty gets an error.
            By default the pool holds `max_len` tokens for every row, and cannot run out.
    """
    batch, max_len = whole_number("batch", batch, 1), whole_number("max_len", max_len, 1)
    page_size, drafts = whole_number("page_size", page_size, 1), whole_number("drafts", drafts)
    fixed = pool_pages(cache_tokens, page_size)
    size = Size(
        batch, max_len, fixed or batch * -(-max_len // page_size), page_size, drafts, model.dtype, bool(model.kv_dtype)
    )
    if not is_traced(model.norm):
        check_state_fits(_empty.eval_shape(model, size, fixed))
    return _empty(model, size, fixed)


def check_state_fits(state: State) -> None:
    what = f"A state of {state.batch} rows of {state.max_len:,} tokens"
    check_fits(what, nbytes(one_share(state)), state.mesh, "Lower max_len or batch, or set cache_tokens.")


# Under jit every leaf gets a buffer of its own, which donation needs.
@functools.partial(jax.jit, static_argnums=(1, 2))
def _empty(model: Model, size: Size, fixed_pages: int | None) -> State:
    zeros, places = jnp.zeros(size.slots, jnp.int32), size.slots * -(-size.max_len // size.page_size)
    table = jnp.arange(places, dtype=jnp.int32) if size.pages >= places else jnp.full(places, -1, jnp.int32)
    layers, placement = model.init_layers(size)
    return State(
        tokens=jnp.zeros((size.slots, size.max_len), jnp.int32),
        lengths=zeros,
        errors=zeros,
        settled=zeros,
        edited=zeros.astype(bool),
        hidden=jnp.zeros((size.slots, size.drafts + 1, model.embed_size), jnp.float32),
        table=table.reshape(size.slots, -1),
        layers=layers,
        vocab_size=model.vocab_size,
        kernels=model.kernels,
        positions=model.positions.outputs if model.positions else None,
        page_size=size.page_size,
        fixed_pages=fixed_pages,
        placement=placement,
    ).placed()


def check_made_for(model: Model, state: State) -> None:
    """This runs while tracing, so it costs a compiled step nothing."""
    size = Size(1, state.max_len, 1, state.max_len, state.drafts, model.dtype, bool(model.kv_dtype))
    if layout(state) != layout(_empty.eval_shape(model, size, None)):
        raise ValueError("This state was made for another model, dtype or mesh. Make one with init_state(model, ...).")


def _admit(state: State, tokens: Array, rows: Rows, allocate: bool) -> tuple[State, Rows]:
    """Flag the rows that cannot take their tokens, and give those rows none."""
    row, index = rows.owners(len(tokens))
    bad = (index >= 0) & ((tokens < 0) | (tokens >= state.vocab_size))
    bad_token = (bad & (row == jnp.arange(len(rows.slot))[:, None])).any(axis=1)
    errors = (
        state.errors[rows.slot]
        | jnp.where(rows.end > state.room, int(Error.OVERFLOW), 0)
        | jnp.where(bad_token, int(Error.BAD_TOKEN), 0)
        | jnp.where((rows.count < 0) | (rows.count > rows.width), int(Error.BAD_LENGTH), 0)
    )
    if allocate and state.is_scarce:
        table, refused = claim(
            state, rows.put(jnp.zeros_like(state.lengths), rows.end, (errors == 0) & (rows.count > 0))
        )
        state, errors = state.replace(table=table), errors | jnp.where(refused[rows.slot], int(Error.OUT_OF_PAGES), 0)
    state = state.replace(errors=rows.put(state.errors, errors, rows.count != 0))
    return state, rows.replace(count=jnp.where(errors == 0, rows.count, 0))


class Advanced(NamedTuple):
    hidden: Array  # [tokens, embed] the final hidden vectors
    state: State
    captured: dict[str, Array]


def advance(
    model: Model,
    state: State,
    tokens: Array,
    rows: Rows,
    drafts: Array | int = 0,
    embeddings: Array | None = None,
    taps: Taps | None = None,
    *,
    keep_pages: bool = False,
    allocate: bool = True,
    remat: bool = False,
) -> Advanced:
    """Run packed `tokens [N]` through the model.

    `rows.slot` names rows of the state, and `rows.start` is their lengths. Unless the pool has a fixed size, there
    must be one row, or all of them as `Rows.dense` has them.

    The last `drafts [rows]` tokens of a row, up to `state.drafts`, stay unsettled until its next step, and until then
    `roll_back` can forget them. With `keep_pages` the pages already hold these tokens. Without `allocate` the caller
    has filled in the table.
    """
    check_made_for(model, state)
    state, rows = _admit(state, tokens, rows, allocate and not keep_pages)
    commit = rows.count - jnp.clip(drafts, 0, jnp.minimum(rows.count, state.drafts))
    accepted = jnp.where(rows.count > 0, rows.start - state.settled[rows.slot], 0)
    batch = Batch(rows, state.table[rows.slot], len(tokens), state.max_len, taps=taps, keep_pages=keep_pages)
    if state.placement:
        batch = dataclasses.replace(
            batch, placement=state.placement, in_order=state.by_row and len(commit) == state.batch
        )
    if state.drafts:
        batch = dataclasses.replace(batch, accepted=accepted, commit=commit)
    row, position = batch.owners

    real = position >= 0
    x = model.embed(state.after_reads(jnp.where(real, tokens, 0))) if embeddings is None else where(real, embeddings, 0)
    hidden, layers = model(x.astype(jnp.float32), state.layers, batch, remat)
    edited = rows.count > 0 if embeddings is not None else batch.shared.get("edited")
    state = state.replace(
        tokens=state.tokens.at[rows.slot[row], jnp.where(real, position, state.max_len)].set(tokens, mode="drop"),
        lengths=rows.put(state.lengths, rows.end),
        settled=rows.put(state.settled, rows.start + commit),
        edited=state.edited if edited is None else rows.put(state.edited, edited, edited),
        hidden=keep_latest(state.hidden, hidden, rows),
        layers=layers,
    )
    return Advanced(hidden, state.placed(), taps.captured(batch) if taps else {})


def logits_of(model: Model, state: State, hidden: Array) -> Array:
    """The logits of `hidden [rows, ..., embed]`, which are NaN in rows with an error."""
    return where(state.errors == 0, model.logits(hidden), jnp.nan)


@jit_with_state("all_logits")
def _step(
    state: State, model: Model, prompt: Prompt, embeddings: Array | None, taps: Taps | None, all_logits: bool
) -> tuple[Array, State, dict[str, Array]]:
    batch, width = prompt.tokens.shape
    rows = Rows.dense(prompt.lengths, state.lengths, width)
    hidden, state, captured = advance(model, state, prompt.tokens.ravel(), rows, embeddings=embeddings, taps=taps)
    if all_logits:
        hidden = where(jnp.arange(width) < prompt.lengths[:, None], hidden.reshape(batch, width, -1), 0)
    return logits_of(model, state, hidden if all_logits else state.last_hidden), state, captured


def check_state(model: Model, state: Any) -> None:
    if not isinstance(model, Model) or not isinstance(state, State):
        raise TypeError(
            f"Expected a model and then a state, not a {type(model).__name__} and a {type(state).__name__}."
        )


def feed(
    model: Model,
    state: State,
    prompt: Prompt,
    to_ladder: bool,
    all_logits: bool,
    donate: bool,
    taps: Taps | None = None,
) -> tuple[Array, State]:
    """Step through a checked prompt, a piece at a time."""
    results = []
    for piece in pieces(prompt, to_ladder):
        logits, state, _ = _step(state, model, piece, None, taps, all_logits=all_logits, donate=donate)
        results.append(logits)
        donate = True  # the states in between are ours
    return (jnp.concatenate(results, axis=1)[:, : prompt.tokens.shape[1]] if all_logits else logits), state


def step(
    model: Model,
    state: State,
    tokens: Tokens | None,
    lengths: ArrayLike | None = None,
    all_logits: bool = False,
    embeddings: ArrayLike | None = None,
    donate: bool = False,
    *,
    capture: Capture = None,
    edit: Edit = None,
) -> tuple[Any, ...]:
    """Append tokens to each row, and return float32 logits and the new state.

    Args:
        tokens: a list of id lists of any lengths, or `[B, T]` padded on the right.
        lengths: `[B]` real tokens in each row, T by default. A row given none gets its last logits again, or
            zeros if it has seen nothing.
        all_logits: return `[B, T, V]`, with zeros for padding, in place of `[B, V]` at each row's last token.
        embeddings: `[B, T, d]` to use in place of the lookup; `tokens` may then be None. The row is marked as edited.
        donate: update the state in place. The old one must not be used again.
        capture: names of values inside the model, such as `"blocks.*.residual"`. A dict of them, each `[B, T, ...]`,
            is then returned as a third result.
        edit: for each name a new value, or a function of the value and its `positions [B, T]`, which are -1 for
            padding. A function compiles once, so give it arrays by `jax.tree_util.Partial`. Changed rows are marked.
    """
    check_state(model, state)
    ids = jnp.zeros(np.shape(embeddings)[:2], jnp.int32) if tokens is None and embeddings is not None else tokens
    prompt = read_prompt(ids, lengths, model.vocab_size, state.batch)  # type: ignore[arg-type]
    vectors, taps = read_embeddings(embeddings, prompt, model.embed_size), Taps.of(capture, edit)
    check_room(state, prompt.lengths)
    if not prompt.tokens.shape[1]:
        seen = peek(state.lengths)
        if seen is not None and not seen.any():
            raise ValueError("The prompt is empty and the state has seen nothing. Give at least one token.")
        if vectors is not None or taps:
            raise ValueError("There are no tokens to embed, capture or edit. Give at least one.")
    if vectors is None and taps is None and capture is None:
        return feed(model, state, prompt, isinstance(tokens, list | tuple), all_logits, donate)
    return _step(state, model, prompt, vectors, taps, all_logits=all_logits, donate=donate)[
        : 2 if capture is None else 3
    ]
