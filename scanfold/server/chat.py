"""From a chat request to a turn, and from its reply to OpenAI's choices."""

import secrets
from typing import Any

import scanfold as sf
from scanfold.engine.text.grammar import json_rule, regex_rule
from scanfold.engine.text.turn import Turn
from scanfold.server.guard import Refusal
from scanfold.server.protocol import Chat, Chatting, Message, ResponseFormat, Tool
from scanfold.server.service import Run

RESERVED = {"self", "messages", "tools", "since", "add_generation_prompt"}
LEAST_LOGPROB = -9999.0  # JSON has no -inf


def answer_rule(form: ResponseFormat) -> str | None:
    if form.regex is not None:
        return regex_rule(form.regex)
    return (
        None if form.type == "text" else json_rule(form.json_schema.schema_ if form.json_schema else {"type": "object"})
    )


def turn_of(tokenizer: sf.Tokenizer, body: Chatting, messages: list[Message], answer: str | None = None) -> Turn:
    if reserved := RESERVED & body.chat_template_kwargs.keys():
        raise Refusal(400, f"chat_template_kwargs may not set {min(reserved)}. Remove it.", "chat_template_kwargs")
    choice, names = body.tool_choice, [tool.function.name for tool in body.tools]
    forced = choice not in ("none", "auto")
    names = [name for name in names if (name == choice.function.name if isinstance(choice, Tool) else choice != "none")]
    if forced and not names:
        raise Refusal(400, "tool_choice asks for a tool that is not in tools. Add it there.", "tool_choice")
    options: dict[str, Any] = {"add_generation_prompt": body.add_generation_prompt}
    if effort := body.reasoning_effort:
        options |= {"reasoning_effort": effort, "enable_thinking": effort != "none", "thinking": effort != "none"}
    tools = [tool.model_dump(exclude_none=True) for tool in body.tools if choice != "none"]
    plain = [message.plain() for message in messages]
    turn = Turn(
        tokenizer, plain, tools, names, forced, body.parallel_tool_calls, answer, options | body.chat_template_kwargs
    )
    if effort and not turn.uses("reasoning_effort") and effort != "none":
        problem = "This model has no levels of reasoning_effort. Use enable_thinking in chat_template_kwargs."
        raise Refusal(400, problem, "reasoning_effort")
    return turn


class ChatChoices:
    whole, chunk, prefix = "chat.completion", "chat.completion.chunk", "chatcmpl"

    def __init__(self, run: Run, body: Chat) -> None:
        if body.top_logprobs and not body.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs. Set that to true.", "top_logprobs")
        self._body, self._tokenizer = body, run.service.tokenizer
        turn = turn_of(self._tokenizer, body, body.messages, answer_rule(body.response_format))
        self._readers, self._calls = [turn.reader() for _ in range(body.n)], [0] * body.n
        options = {"top_logprobs": body.top_logprobs, "grammar": turn.grammar(), "keep_special": turn.dialect.marks}
        run.submit(body, [turn.ids], "messages", **options)

    def first_chunks(self) -> list[dict[str, Any]]:
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [{"index": index, **opening} for index in range(self._body.n)]

    def choice(self, index: int, new: sf.Result) -> dict[str, Any]:
        """For a part of a streamed reply, or for the whole of another."""
        reader, streams = self._readers[index], self._body.stream
        parts = reader.push(new.text, last=new.finish_reason is not None)
        calls = [
            {
                "id": f"call_{secrets.token_hex(12)}",
                "type": "function",
                "function": call._asdict(),
                **({"index": number} if streams else {}),
            }
            for number, call in enumerate(parts.calls, self._calls[index])
        ]
        self._calls[index] += len(calls)
        fields = {"content": parts.content, "reasoning_content": parts.reasoning, "tool_calls": calls}
        message: dict[str, Any] = {name: value for name, value in fields.items() if value}
        if not streams:
            message = {"role": "assistant", "content": None if calls else "", "refusal": None} | message
        return {
            "index": index,
            "delta" if streams else "message": message,
            "logprobs": {"content": self._logprobs(new), "refusal": None} if self._body.logprobs else None,
            "finish_reason": "tool_calls" if reader.calls and new.finish_reason == "stop" else new.finish_reason,
        }

    def _logprobs(self, new: sf.Result) -> list[dict[str, Any]]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            data = self._tokenizer.token_bytes(token)
            return {"token": data.decode(errors="replace"), "bytes": list(data), "logprob": max(logprob, LEAST_LOGPROB)}

        rows = list(zip(new.tokens, new.logprobs, new.top_logprobs or [[]] * len(new.tokens), strict=True))
        if rows and rows[-1][0] in self._tokenizer.eos_ids and not self._body.ignore_eos:
            rows.pop()  # it is no part of the content
        return [
            entry(token, logprob) | {"top_logprobs": [entry(*other) for other in top]} for token, logprob, top in rows
        ]
