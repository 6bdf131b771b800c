"""Text and chats as token ids."""

import functools
import itertools
import json
import re
import uuid
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import llguidance
import numpy as np
from jax.typing import ArrayLike

from scanfold.engine.source import Name, Source
from scanfold.engine.text.core import Core
from scanfold.engine.text.marks import any_of
from scanfold.engine.text.special import eos_ids, named_tokens
from scanfold.engine.text.stream import TextStream
from scanfold.engine.text.template import render

Messages = Sequence[Mapping[str, Any]]

# Marks that pass through a template unharmed, and that no text contains.
QUOTED, CUT, REPLY = (uuid.uuid4().hex for _ in range(3))


class Tokenizer:
    """A checkpoint's tokenizer and chat template."""

    def __init__(self, source: Source) -> None:
        self._name, self._named = source.name, named_tokens(source)
        if (definition := source.text("tokenizer.json")) is None:
            raise FileNotFoundError(
                f"{source.name} has no tokenizer.json. Copy it from the model that this is based on."
            )
        try:
            self._core = Core(definition)
        except Exception as error:  # the old library raises nothing narrower
            raise ValueError(f"tokenizer.json of {source.name} is damaged ({error}). Download it again.") from None
        self.eos_ids = eos_ids(source)
        self._special = {token.content: number for number, token in self._core.added.items() if token.special}
        self._special_text = any_of(self._special)
        self._templates = source.text("chat_template.jinja") or source.json("tokenizer_config.json").get(
            "chat_template"
        )
        # DeepSeek's tokens for turns, among others, are not flagged as special.
        added, templates = (token.content for token in self._core.added.values()), str(self._templates)
        markup = [text for text in added if re.fullmatch("<.+>", text) and text in templates]
        self._quotable = any_of([*self._special, *markup])

    @property
    def has_chat_template(self) -> bool:
        return bool(self._templates)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The ids of a raw prompt. It gets the BOS that the tokenizer adds, unless it starts with one already."""
        ids = self._encode(text, add_special_tokens=add_special_tokens)
        bos = self._special.get(self._named.get("bos_token", ""))
        doubled = ids[:2] == [bos, bos] and ids[:2] != self._encode(text, add_special_tokens=False)[:2]
        return ids[1:] if doubled else ids

    def decode(self, ids: ArrayLike | Sequence[int], skip_special_tokens: bool = True) -> str:
        """Ids past the tokenizer's vocabulary, which models often pad, give no text."""
        ids = np.asarray(ids)
        if ids.ndim != 1 or (ids.size and (ids.dtype.kind not in "iu" or ids.min() < 0)):
            raise ValueError("ids must be one row of token ids, none of them negative.")
        return self._core.decode(ids.tolist(), skip_special_tokens)

    def pieces(self, ids: Sequence[int], context: Sequence[int] = ()) -> list[str]:
        """The text that each id adds, special tokens included. A character belongs to the id that completes it."""
        return list(map(self.stream((), context, (), self._special).push, ids))

    def stream(
        self,
        stop_strings: Sequence[str] = (),
        context: Sequence[int] = (),
        stop: Collection[int] | None = None,
        keep_special: Collection[str] = (),
    ) -> TextStream:
        """Decodes a reply as its ids arrive, up to a stop string or a `stop` id, which are by default the EOS ids.

        `context` is the ids before the reply, which may decide its first space. Of the special tokens, only those in
        `keep_special` give text.
        """
        hidden = {number for text, number in self._special.items() if text not in keep_special}
        return TextStream(self._core, self.eos_ids if stop is None else stop, stop_strings, context, hidden)

    @functools.cached_property
    def _vocabulary(self) -> llguidance.LLTokenizer:
        """The bytes of every token, for grammars."""
        ends = [number for number in self.eos_ids if number < self._core.size]
        try:
            return llguidance.LLTokenizer(self._core.definition, eos_token=ends or None)
        except ValueError as error:
            raise ValueError(f"The bytes of {self._name}'s tokens are unknown ({error}). Use no grammar.") from None

    def token_bytes(self, token: int) -> bytes:
        """They need not be whole characters."""
        return self._vocabulary.decode_bytes([token]) if token < self._vocabulary.vocab_size else b""

    def _in_lark(self, text: str) -> str:
        """What a grammar calls this text. It names special tokens by their ids."""
        rule = []
        for is_special, run in itertools.groupby(self.encode(text, False), self._vocabulary.is_special_token):
            ids = list(run)
            rule += [f"<[{token}]>" for token in ids] if is_special else [json.dumps(self.decode(ids, False))]
        return " ".join(rule)

    def chat(
        self,
        messages: Messages,
        tools: Sequence[Mapping[str, Any]] | None = None,
        since: int = 0,
        add_generation_prompt: bool = True,
        **template_options: Any,
    ) -> list[int]:
        """The ids of a conversation. Special tokens written in any message but the assistant's stay plain text.

        `since` is how many of the messages the state has already seen; only the ids to append are returned. If the
        last of those is the assistant's, the state is taken to have generated it, up to and including its stop token.
        """
        if (
            isinstance(messages, str)
            or not messages
            or not all(isinstance(m, Mapping) and "role" in m for m in messages)
        ):
            raise ValueError('messages must be a list that is not empty, as in [{"role": "user", "content": "Hi"}].')
        if not 0 <= since <= len(messages):
            raise ValueError(f"since is {since}. It must be from 0 to the number of messages, {len(messages)}.")
        quoted = [message if message["role"] == "assistant" else self._quote(message) for message in messages]
        options = {"tools": self._quote(tools), "add_generation_prompt": add_generation_prompt}
        options |= self._quote(template_options)
        if since and messages[since - 1]["role"] == "assistant":
            return self._encode_chat(self._after_reply(quoted, since - 1, options)[1])
        text = self._render(quoted, options)
        seen = self._render(quoted[:since], options | {"add_generation_prompt": False}) if since else ""
        if not text.startswith(seen):
            raise ValueError("This chat template rewrites earlier turns. Start a new state, with since=0.")
        return self._encode_chat(text.removeprefix(seen))

    def end_of_turn(self) -> list[int]:
        """The ids that close a reply, for one that was cut short."""
        messages = [{"role": "user", "content": "."}, {"role": "assistant"}, {"role": "user", "content": "."}]
        return self._encode_chat(self._after_reply(messages, 1, {"tools": None, "add_generation_prompt": True})[0])

    def _after_reply(self, messages: Messages, index: int, options: dict[str, Any]) -> tuple[str, str]:
        """What closes the assistant's message `index`, and the text after that.

        Templates rewrite old replies, dropping their reasoning for instance, so the place is found by a mark.
        """
        marked = [*messages[:index], {**messages[index], "content": REPLY}, *messages[index + 1 :]]
        _, found, rest = self._render(marked, options).rpartition(REPLY)
        for token in self._special_text.finditer(rest if found else ""):
            if self._special[token[0]] in self.eos_ids or not messages[index].get("tool_calls"):
                return rest[: token.end()], rest[token.end() :]
        raise ValueError(
            "This chat template does not end a reply with a special token. Start a new state, with since=0."
        )

    def _template(self, with_tools: bool) -> str:
        template = self._templates
        if isinstance(template, list):
            by_name = {entry["name"]: entry["template"] for entry in template}
            template = by_name.get("tool_use" if with_tools else "default") or by_name.get("default")
        if not template:
            raise ValueError(f"{self._name} has no chat template. Give it a raw prompt, with --raw or encode().")
        return template

    def _render(self, messages: Messages, options: dict[str, Any]) -> str:
        return render(
            self._template(bool(options["tools"])), {**self._named, "messages": messages, "documents": None, **options}
        )

    def _quote(self, value: Any) -> Any:
        """Break up the special tokens in every string, so that they cannot forge a turn."""
        if isinstance(value, str):
            return self._quotable.sub(lambda m: m[0][0] + (QUOTED if m[0] in self._special else CUT) + m[0][1:], value)
        if isinstance(value, Mapping):
            return {self._quote(key): self._quote(item) for key, item in value.items()}
        return [self._quote(item) for item in value] if isinstance(value, list | tuple) else value

    def _encode_chat(self, text: str) -> list[int]:
        if CUT in text:  # the tokenizer can be told to pass over special tokens, but not other added ones
            return [token for piece in text.split(CUT) for token in self._encode_chat(piece)]
        if QUOTED not in text:  # in one piece, since a tokenizer may treat the start of a text specially
            return self._encode(text, add_special_tokens=False)
        ids: list[int] = []
        for index, piece in enumerate(re.split(f"({self._special_text.pattern})", text)):
            ids += self._encode(
                piece.replace(QUOTED, ""), add_special_tokens=False, encode_special_tokens=index % 2 == 0
            )
        return ids

    def _encode(self, text: str, **options: bool) -> list[int]:
        if re.search("[\ud800-\udfff]", text):  # how Python passes on bytes that it could not decode
            raise ValueError("The text is not valid UTF-8. Save or type it as UTF-8.")
        return self._core.encode(text, **options)


def load_tokenizer(name_or_folder: Name) -> Tokenizer:
    """The tokenizer of a model on the Hugging Face hub, or in a folder."""
    return Tokenizer(Source(name_or_folder))
