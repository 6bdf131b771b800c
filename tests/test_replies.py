"""Thinking and tool calls in each family's format, and replies under a grammar."""

import json
import random
import re

import jsonschema
import pytest

import scanfold as sf
from scanfold.engine.text.dialects import HARMONY, dialect_of
from scanfold.engine.text.reader import Parts, Reader
from tests.engines import SIZES

SCHEMAS = {"find": {"properties": {"name": {"type": "string"}, "count": {"type": "integer"}, "tags": {}}}}
ARGUMENTS = {"name": "7", "count": 7, "tags": ["é", True, None]}
JSON, TAGS = json.dumps(ARGUMENTS), json.dumps(ARGUMENTS["tags"])
THOUGHT = "<think>\nHmm.\n</think>\n\nOne moment.\n"


def deepseek(call):
    text = f"{THOUGHT}[calls_begin][call_begin]{call}[call_end][calls_end]"
    return re.sub(r"\[(\w+)\]", lambda m: f"<\uff5ctool▁{m[1].replace('_', '▁')}\uff5c>", text)


REPLIES = {
    "hermes": f'{THOUGHT}<tool_call>\n{{"name": "find", "arguments": {JSON}}}\n</tool_call>',
    "qwen": f"{THOUGHT}<tool_call>\n<function=find>\n<parameter=name>\n7\n</parameter>\n<parameter=count>\n7\n"
    f"</parameter>\n<parameter=tags>\n{TAGS}\n</parameter>\n</function>\n</tool_call>",
    "glm": f"{THOUGHT}<tool_call>find<arg_key>name</arg_key><arg_value>7</arg_value>\n<arg_key>count</arg_key>\n"
    f"<arg_value>7</arg_value><arg_key>tags</arg_key><arg_value>{TAGS}</arg_value></tool_call>",
    "lfm2": f"{THOUGHT}<|tool_call_start|>[find(name='7', count=7, tags=['é', True, null])]<|tool_call_end|>",
    "olmo": f"{THOUGHT}<function_calls>find(name='7', count=7, tags={TAGS})\n</function_calls>",
    "deepseek v3": deepseek(f"function[sep]find\n```json\n{JSON}\n```"),
    "deepseek v3.1": deepseek(f"find[sep]{JSON}"),
    "harmony": "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant<|channel|>commentary<|message|>One moment."
    f"<|end|><|start|>assistant<|channel|>commentary to=functions.find <|constrain|>json<|message|>{JSON}<|call|>",
}  # fmt: skip


def read(dialect, text, cuts=()):
    reader, whole, edges = Reader(dialect, SCHEMAS), Parts(), [0, *sorted(cuts), len(text)]
    for number in range(1, len(edges)):
        new = reader.push(text[edges[number - 1] : edges[number]], last=number == len(edges) - 1)
        whole = Parts(whole.reasoning + new.reasoning, whole.content + new.content, whole.calls + new.calls)
    return whole


@pytest.mark.parametrize("reply", REPLIES.values(), ids=REPLIES)
def test_each_format_whole_and_a_character_at_a_time(reply):
    for cuts in (), range(len(reply)):
        parts = read(dialect_of(reply), reply, cuts)
        assert (parts.reasoning, parts.content) == ("Hmm.", "One moment.")
        assert [(call.name, json.loads(call.arguments)) for call in parts.calls] == [("find", ARGUMENTS)]


@pytest.mark.parametrize("reply", REPLIES.values(), ids=REPLIES)
def test_a_mangled_reply_never_raises_and_reads_the_same_however_it_is_cut(reply):
    dialect, chance, called = dialect_of(reply), random.Random(0), 0
    for _ in range(300):
        pieces = re.findall(r"<[^<>]*>|\w+|.", reply, re.DOTALL)
        for _ in range(chance.randint(1, 3)):
            pieces[chance.randrange(len(pieces))] = chance.choice(["", "\0", " ", "[" * 300, "1e999", *pieces[::5]])
        text = "".join(pieces)
        whole = read(dialect, text)
        assert read(dialect, text, chance.sample(range(len(text)), 20)) == whole, text
        called += all(isinstance(json.loads(call.arguments), dict) for call in whole.calls) and bool(whole.calls)
        assert whole.calls or dialect is HARMONY or "find" not in text or "find" in whole.content + whole.reasoning
    assert 0 < called < 300


def test_a_python_call_is_never_run(tmp_path):
    reply = f"<|tool_call_start|>[find(name=open({str(tmp_path / 'x')!r}, 'w'))]<|tool_call_end|>"
    assert read(dialect_of(reply), reply) == Parts(content=reply) and not list(tmp_path.iterdir())


def test_grammars_hold_in_a_batch_and_with_drafts(chat_folder):
    model, tokenizer = sf.load(chat_folder), sf.load_tokenizer(chat_folder)
    schema = {"type": "array", "items": {"enum": ["north", "south"]}, "minItems": 5, "maxItems": 6}
    grammars = [sf.Grammar.json(schema), sf.Grammar.regex(r"(xy[01]-){8}"), None]

    def replies(**options):
        with sf.Engine(model, tokenizer, **SIZES | options) as engine:
            requests = [engine.submit("go", sf.Sampling(1, seed=4), 80, grammar=grammar) for grammar in grammars]
            return [request.result() for request in requests], engine.stats

    (alone, _), (together, stats) = replies(max_batch=1), replies(speculate=3)
    assert [(r.tokens, r.logprobs) for r in together] == [(r.tokens, r.logprobs) for r in alone] and stats.accepted > 5
    jsonschema.validate(json.loads(alone[0].text), schema)
    assert re.fullmatch(r"(xy[01]-){8}", alone[1].text) and alone[0].finish_reason == alone[1].finish_reason == "stop"
    with sf.Engine(model, tokenizer, **SIZES) as engine, pytest.raises(ValueError, match="cannot be followed"):
        engine.submit("go", grammar=sf.Grammar.regex("("))
