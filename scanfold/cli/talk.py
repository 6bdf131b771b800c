"""Streaming replies to a terminal, for `generate` and `chat`."""

import contextlib
import itertools
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import click

import scanfold as sf
from scanfold.engine.replay import Log

CHAT_LENGTH = 8192


@contextlib.contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """Ctrl-C sets a flag: raised in the middle of a step, it would lose the donated state."""
    interrupted = threading.Event()
    previous = signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, previous)


def lines_typed() -> Iterator[str]:
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (gives `input` editing and history)
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        except KeyboardInterrupt:
            click.echo("\n(Ctrl-D ends the chat.)", err=True)
            continue
        if line.strip():
            yield line


class Talk:
    """One sequence, and the text that goes into it and comes out of it."""

    def __init__(
        self,
        model: str,
        dtype: str | None,
        kernels: str,
        exact: bool,
        max_new_tokens: int,
        max_len: int | None,
        system: str | None,
        stop_strings: Sequence[str],
        **sampling: Any,
    ) -> None:
        self.name, self.sampling = model, sf.Sampling(**sampling)
        self.model, self.tokenizer = sf.load(model, dtype=dtype, kernels=kernels, exact=exact), sf.load_tokenizer(model)
        self.max_new_tokens, self.max_len, self.stop_strings = max_new_tokens, max_len, stop_strings
        self.messages = [] if system is None else [{"role": "system", "content": system}]

    def answer(self, prompt: str, raw: bool, record: str | None) -> None:
        if raw and self.messages:
            raise ValueError("--system needs the chat template. Leave out either it or --raw.")
        ids = self.tokenizer.encode(prompt) if raw else self.tokenizer.chat([*self.messages, user(prompt)])
        needed = 1 << (len(ids) + self.max_new_tokens - 1).bit_length()  # few sizes, so the compiled ones are reused
        self._start(needed)
        if record is None:
            self._feed(ids)
            self._reply(self._tokens(), ids if raw else (), threading.Event())
        else:
            log = Log.start(self.model, ids, self.state.max_len, self.sampling, self.name)
            self._reply(log.extend(self.model), ids if raw else (), threading.Event())
            log.write(record)

    def converse(self) -> None:
        self.tokenizer.chat([*self.messages, user(".")])  # a missing template is reported before anyone types
        self._start(CHAT_LENGTH)
        seen, closing = 0, list[int]()
        for line in lines_typed():
            with deferred_interrupt() as interrupted:
                try:
                    self._feed(closing + self.tokenizer.chat([*self.messages, user(line)], since=seen))
                except ValueError as error:
                    click.echo(f"Error: {error}", err=True)
                    continue
                text, closed = self._reply(self._tokens(), (), interrupted)
                self.messages += [user(line), {"role": "assistant", "content": text}]
                seen, closing = len(self.messages), [] if closed else self.tokenizer.end_of_turn()

    def _start(self, wanted: int) -> None:
        self.state = sf.init_state(self.model, 1, self.max_len or min(wanted, self.model.context or wanted))

    def _feed(self, ids: list[int]) -> None:
        _, self.state = sf.step(self.model, self.state, [ids], donate=True)

    def _tokens(self) -> Iterator[int]:
        for _ in range(self.state.room - int(self.state.lengths[0])):
            out = sf.generate(self.model, self.state, max_new_tokens=1, sampling=self.sampling, donate=True)
            self.state = out.state
            if out.state.errors.item():
                raise ValueError("The model's logits are not finite. Check its weights, or try --dtype float32.")
            yield out.tokens.item()

    def _reply(self, tokens: Iterator[int], context: Sequence[int], interrupted: threading.Event) -> tuple[str, bool]:
        """Print a reply as it comes. Returns its text, and whether the model ended it."""
        stream, text, taken = self.tokenizer.stream(self.stop_strings, context), "", []
        for token in itertools.islice(tokens, self.max_new_tokens):
            taken.append(token)
            click.echo(piece := stream.push(token), nl=False, color=True)
            text += piece
            if stream.stopped or interrupted.is_set():
                break
        click.echo(rest := stream.finish(), color=True)
        if len(taken) < self.max_new_tokens and not stream.stopped and not interrupted.is_set():
            click.echo(f"The reply was cut at {self.state.room} tokens in all. Raise --max-len.", err=True)
        return text + rest, bool(taken) and taken[-1] in self.model.eos_ids


def user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}
