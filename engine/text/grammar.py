"""Structured output: a grammar, and the tokens that it allows at each step of one reply."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

# Free whitespace lets a weak model write nothing else.
SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_rule(schema: Mapping[str, Any]) -> str:
    if not isinstance(schema, Mapping):
        raise TypeError(f"A JSON schema must be a dict, not a {type(schema).__name__}. Try .model_json_schema().")
    return "%json " + json.dumps({**schema, "x-guidance": SPACING | {"coerce_one_of": True}})


def regex_rule(pattern: str) -> str:
    (grammar,) = json.loads(LLMatcher.grammar_from_regex(pattern))["grammars"]
    return grammar["lark_grammar"].removeprefix("start:").strip()


@dataclasses.dataclass(frozen=True)
class Grammar:
    """What a reply must look like, in llguidance's dialect of Lark. Give it to an `Engine` as `grammar=`."""

    lark: str

    @classmethod
    def json(cls, schema: Mapping[str, Any] | None = None) -> Grammar:
        """JSON that fits the schema, or any object."""
        return cls(f"start: {json_rule({'type': 'object'} if schema is None else schema)}")

    @classmethod
    def regex(cls, pattern: str) -> Grammar:
        """Text that matches as a whole, in the syntax of Rust's `regex`."""
        return cls(f"start: {regex_rule(pattern)}")


class Constraint:
    """One reply's way through a grammar."""

    def __init__(self, grammar: Grammar, vocabulary: LLTokenizer, vocab_size: int) -> None:
        if not isinstance(grammar, Grammar):
            raise TypeError(f"grammar must be a Grammar, such as Grammar.json(schema), not a {type(grammar).__name__}.")
        limits = LLParserLimits(verbose_errors=False)
        self._matcher = LLMatcher(vocabulary, LLMatcher.grammar_from_lark(grammar.lark), log_level=0, limits=limits)
        self._words = -(-vocab_size // 32)
        if self.problem:
            raise ValueError(self.problem)

    @property
    def problem(self) -> str:
        error = self._matcher.get_error().partition("\n")[0]
        return error and f"The grammar or schema cannot be followed ({error:.300}). Correct or simplify it."

    def push(self, token: int) -> bool:
        """Take a drawn token, and say whether nothing can follow it."""
        return self._matcher.consume_token(token) and self._matcher.is_stopped()

    def allowed_prefix(self, guesses: list[int]) -> list[int]:
        return guesses and guesses[: self._matcher.validate_tokens(guesses)]

    def masks(self, drafts: list[int]) -> np.ndarray:
        """A row of bits for the next token, and one for the token after each draft. After a failure all are 0."""
        masks, matcher = np.zeros((len(drafts) + 1, self._words), np.int32), self._matcher
        for index, mask in enumerate(masks):
            if index:
                matcher = matcher.deep_copy() if index == 1 else matcher
                matcher.consume_token(drafts[index - 1])
            bits = np.frombuffer(matcher.compute_bitmask(), np.int32)[: self._words]
            mask[: len(bits)] = 0 if matcher.is_error() else bits
        return masks
