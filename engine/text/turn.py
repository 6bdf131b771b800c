"""The assistant's next turn, with tools and structured output: its prompt, its grammar, and the reader of its reply."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from scanfold.engine.text.calls import Call
from scanfold.engine.text.dialects import Dialect, dialect_of
from scanfold.engine.text.grammar import Grammar, json_rule, regex_rule
from scanfold.engine.text.reader import Reader
from scanfold.engine.text.tokenizer import Tokenizer

Message = dict[str, Any]
OFFER = "You can call these functions:\n{tools}\n\nTo call one, write:\n{example}"


@dataclasses.dataclass
class Turn:
    """Messages and tools are in OpenAI's form, with their content as text.

    Args:
        callable_tools: the names of those that the reply may call.
        forced: it must call one. That call is plain JSON under a grammar, so any model can make it.
        answer: a rule of Lark that its content must follow.
    """

    tokenizer: Tokenizer
    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]]
    callable_tools: Sequence[str]
    forced: bool
    parallel: bool
    answer: str | None
    template_options: Mapping[str, Any]

    def __post_init__(self) -> None:
        self._template = self.tokenizer._template(bool(self.tools))
        self.dialect: Dialect = dialect_of(self._template)
        functions = [tool["function"] for tool in self.tools]
        self._schemas = {f["name"]: f.get("parameters") or {} for f in functions if f["name"] in self.callable_tools}
        self.ids = self.tokenizer.chat(self._fitted(), self.tools or None, **self.template_options)
        ending = self.tokenizer.decode(self.ids[-16:], skip_special_tokens=False).rstrip()
        self._thinking = ending.endswith(self.dialect.thinking[0])
        self._may_think = self.uses("</think>", "<|channel|>") and not ending.endswith("</think>")

    def uses(self, *words: str) -> bool:
        return any(word in self._template for word in words)

    def _fitted(self) -> list[Message]:
        """Whatever the template would drop in silence is written into the messages."""
        messages = [self._fit(dict(message)) for message in self.messages]
        if self.tools and not re.search(r"\btools\b", self._template):
            listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in self.tools)
            offer = OFFER.format(tools=listed, example=self.dialect.written(Call("NAME", '{"ARGUMENT": "VALUE"}')))
            system = [messages.pop(0)["content"]] if messages[0]["role"] == "system" else []
            messages.insert(0, {"role": "system", "content": "\n\n".join([*system, offer])})
        return messages

    def _fit(self, message: Message) -> Message:
        if message["role"] == "developer" and not self.uses("developer"):
            message["role"] = "system"
        if message["role"] == "tool" and not self.uses("'tool'", '"tool"', "List of tools"):
            return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        if message.get("reasoning_content") and not (message["content"] and self.dialect.answering):
            message["thinking"] = message["reasoning_content"]
        made = message.pop("tool_calls", None) or []
        try:
            calls = [Call.of(call["function"]["name"], call["function"]["arguments"] or {}) for call in made]
        except (ValueError, RecursionError):
            raise ValueError("A tool call in messages has a bad name, or arguments that are no JSON object.") from None
        if calls and not self.uses("tool_calls"):
            message["content"] = "\n".join(filter(None, [message["content"], *map(self.dialect.written, calls)]))
        elif calls:
            if self.dialect.arguments_as_text and self.uses("['content'] is none"):  # else it would drop the calls
                message["content"] = message["content"] or None
            read = str if self.dialect.arguments_as_text else json.loads
            functions = ({"name": call.name, "arguments": read(call.arguments)} for call in calls)
            message["tool_calls"] = [call | {"function": f} for call, f in zip(made, functions, strict=True)]
        return message

    def reader(self) -> Reader:
        return Reader(self.dialect, self._schemas, self._thinking, self.forced, 1024 if self.parallel else 1)

    def grammar(self) -> Grammar | None:
        """The model may think first, as it likes."""
        if not self.forced and self.answer is None:
            return None
        rules, spell, dialect = dict[str, str](), self.tokenizer._in_lark, self.dialect
        if self.forced:
            rules |= {
                f"arguments_{i}": json_rule({"type": "object", **s}) for i, s in enumerate(self._schemas.values())
            }
            heads = (json.dumps(f'{{"name": "{name}", "arguments": ') for name in self._schemas)
            rules["answer"] = " | ".join(f'{head} arguments_{i} "}}"' for i, head in enumerate(heads))
        else:
            rules["answer"] = str(self.answer)
        rules["reply"] = f"{spell(dialect.answering)} answer"
        if self._schemas and not self.forced:
            tokens = [token for token in map(spell, dialect.marks) if re.fullmatch(r"<\[\d+\]>", token)]
            rules["reply"] += f" | {spell(dialect.opening)} ({' | '.join(['/(?s:.+)/', *tokens])})*"

        opening, closing = dialect.thinking
        if spell(closing).startswith('"'):  # plain text, at which the thought has to stop by itself
            rules["thought[lazy]"] = regex_rule("(?s:.*)" + re.escape(closing))
        else:
            rules["thought"] = f"/(?s:.*)/ {spell(closing)}"
        thought = "thought" if dialect.answering else r"thought /\n{0,2}/"
        before = thought if self._thinking else f"({spell(opening)} {thought})?" if self._may_think else ""
        return Grammar("\n".join(f"{name}: {rule}" for name, rule in {"start": f"{before} reply", **rules}.items()))
