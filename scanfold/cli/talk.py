"""Streaming replies to a terminal, for `generate` and `chat`."""

import contextlib
import functools
import itertools
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import click

import scanfold as sf
from scanfold.cli.setup import Setup
from scanfold.engine.replay import Log

CHAT_LENGTH = 8192


@contextlib.contextmanager
def on_interrupt(action: Callable[[], object]) -> Iterator[None]:
    previous = signal.signal(signal.SIGINT, lambda *_: action())
    try:
        yield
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
        self, setup: Setup, max_new_tokens: int, system: str | None, stop_strings: Sequence[str], **sampling: Any
    ) -> None:
        self.setup, self.sampling = setup, sf.Sampling(**sampling)
        self.max_new_tokens, self.stop_strings = max_new_tokens, stop_strings
        self.messages = [] if system is None else [{"role": "system", "content": system}]

    def answer(self, prompt: str, raw: bool, record: str | None) -> None:
        tokenizer = self.setup.tokenizer
        ids = tokenizer.encode(prompt) if raw else tokenizer.chat([*self.messages, user(prompt)])
        needed = 1 << (len(ids) + self.max_new_tokens - 1).bit_length()  # few sizes, so the compiled ones are reused
        if record is not None:
            return self._record(ids, self._room(needed), record)
        with self._engine(needed, prefix_cache=self.setup.cache_dir is not None) as engine:
            self._show(engine.submit(ids, self.sampling, self.max_new_tokens, None, self.stop_strings))

    def converse(self) -> None:
        tokenizer = self.setup.tokenizer
        tokenizer.chat([*self.messages, user(".")])  # a missing template is reported before anyone types
        ids, seen = list[int](), 0
        with self._engine(CHAT_LENGTH, prefix_cache=True) as engine:
            for line in lines_typed():
                try:
                    prompt = ids + tokenizer.chat([*self.messages, user(line)], since=seen)
                    request = engine.submit(prompt, self.sampling, self.max_new_tokens, None, self.stop_strings)
                    with on_interrupt(functools.partial(engine.cancel, request)):
                        reply = self._show(request)
                except ValueError as error:
                    click.echo(f"Error: {error}", err=True)
                    continue
                closed = reply.tokens and reply.tokens[-1] in engine.model.eos_ids
                self.messages += [user(line), {"role": "assistant", "content": reply.text}]
                ids, seen = prompt + reply.tokens + ([] if closed else tokenizer.end_of_turn()), len(self.messages)

    def _room(self, wanted: int) -> int:
        return self.setup.max_len or min(wanted, self.setup.loaded.context or wanted)

    def _engine(self, wanted: int, prefix_cache: bool) -> sf.Engine:
        sizes = {"max_batch": 1, "max_len": self._room(wanted), "cache_tokens": self._room(wanted), "snapshots": 4}
        return self.setup.engine(**sizes, prefix_cache=prefix_cache, warm_up=False)

    def _show(self, request: sf.Request) -> sf.Result:
        for part in request:
            click.echo(part.text, nl=False, color=True)
        reply = request.result()
        self._end("", reply.finish_reason == "length", reply.prompt_tokens, len(reply.tokens))
        return reply

    def _record(self, ids: list[int], max_len: int, file: str) -> None:
        """A log needs each step's logits, which an engine does not keep."""
        log = Log.start(self.setup.loaded, ids, max_len, self.sampling, self.setup.model)
        stream, count = self.setup.tokenizer.stream(self.stop_strings, ids), 0
        for token in itertools.islice(log.extend(self.setup.loaded), self.max_new_tokens):
            click.echo(stream.push(token), nl=False, color=True)
            count += 1
            if stream.stopped:
                break
        self._end(stream.finish(), not stream.stopped, len(ids), count)
        log.write(file)

    def _end(self, text: str, cut: bool, prompt_tokens: int, reply_tokens: int) -> None:
        click.echo(text, color=True)
        if cut and reply_tokens < self.max_new_tokens:
            click.echo(f"The reply was cut at {prompt_tokens + reply_tokens} tokens in all. Raise --max-len.", err=True)


def user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}
