"""The marks with which a model sets off its thinking and its tool calls. Its chat template shows which it uses."""

import dataclasses
from collections.abc import Callable

from scanfold.engine.text import calls
from scanfold.engine.text.calls import Call, Schemas


@dataclasses.dataclass(frozen=True)
class Dialect:
    sign: str  # found in the templates of this dialect, and in none of the later ones
    opening: str  # of a call
    closing: str
    parse: Callable[[str, Schemas], list[Call]]
    write: Callable[[Call], str] = calls.write_hermes  # for a template that cannot
    inner: tuple[str, ...] = ()  # further marks, which may be special tokens
    thinking: tuple[str, str] = "<think>", "</think>"
    answering: str = ""
    arguments_as_text: bool = False  # its template wants them as JSON text, and not as a dict

    @property
    def marks(self) -> tuple[str, ...]:
        return self.opening, self.closing, *self.inner, *self.thinking

    def written(self, call: Call) -> str:
        gap = "\n" * (self.write is calls.write_hermes)
        return f"{self.opening}{gap}{self.write(call)}{gap}{self.closing}"


TAGS = "<tool_call>", "</tool_call>"
HERMES = Dialect("", *TAGS, calls.hermes)
LFM2 = "<|tool_call_start|>", "<|tool_call_end|>", calls.python, calls.write_python
# Harmony's replies are whole messages with headers, which `Reader` takes apart itself.
HARMONY = Dialect(
    "<|channel|>",
    "<|channel|>commentary",
    "<|call|>",
    calls.hermes,
    inner=("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|return|>"),
    thinking=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    answering="<|channel|>final<|message|>",
)
DIALECTS = (
    HARMONY,
    Dialect("<function=", *TAGS, calls.qwen),
    Dialect("<arg_key>", *TAGS, calls.glm, inner=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")),
    Dialect("<|tool_call_start|>", *LFM2),
    Dialect("List of tools: ", *LFM2),
    Dialect(
        calls.SEPARATOR,
        "<｜tool▁calls▁begin｜>",  # noqa: RUF001
        "<｜tool▁calls▁end｜>",  # noqa: RUF001
        calls.deepseek,
        calls.write_deepseek,
        calls.DEEPSEEK,
        arguments_as_text=True,
    ),
    Dialect("<function_calls>", "<function_calls>", "</function_calls>", calls.python, calls.write_python),
    Dialect('"parameters": dictionary', calls.LLAMA, "<|eot_id|>", calls.llama),
    HERMES,
)


def dialect_of(template: str) -> Dialect:
    return next(dialect for dialect in DIALECTS if dialect.sign in template)
