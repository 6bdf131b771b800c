"""What we write, read by transformers and PEFT themselves. `.ci/full peers` installs them."""

import dataclasses
import importlib.util
import itertools
import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest

import scanfold as sf
from scanfold.engine.text.grammar import Constraint
from scanfold.engine.text.turn import Turn
from tests import tiny
from tests.support import assert_close
from tests.test_training import add, last_logits, like
from tests.tiny import text

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore")]


def in_transformers(folder, adapter=None):
    torch, transformers, peft = map(pytest.importorskip, ("torch", "transformers", "peft"))
    is_multimodal = "text_config" in (folder / "config.json").read_text()
    auto = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    model, problems = auto.from_pretrained(folder, attn_implementation="eager", output_loading_info=True)
    assert not any(problems.values()), problems
    model = peft.PeftModel.from_pretrained(model, adapter) if adapter else model
    with torch.no_grad():
        return model.eval()(input_ids=torch.tensor(tiny.prompts()[:1]).long(), use_cache=False).logits[0, -1].numpy()


@pytest.mark.parametrize("name", tiny.names())
def test_transformers_loads_a_trained_model(model_of, folder_of, name, tmp_path):
    model = model_of(name)
    if "quantization_config" not in tiny.description(name)["config"]:
        model = add(model, like(model, 0, 0.01))
    sf.save(tmp_path, model, folder_of(name))
    assert_close(last_logits(model), in_transformers(tmp_path), 5e-4)


@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen3_5", "qwen3_5_text", "lfm2", "gemma3_text", "deepseek_v3"])
def test_peft_loads_a_new_adapter(model_of, folder_of, name, tmp_path):
    adapter = like(sf.init_lora(model_of(name), jax.random.key(0), rank=2, alpha=3), 0, 0.05)
    sf.save_lora(tmp_path, adapter, folder_of(name))
    logits = last_logits(sf.apply_lora(model_of(name), adapter))
    assert abs(logits - tiny.expected_logits(name)[0, -1]).max() > 0.02
    assert_close(np.array(logits), in_transformers(folder_of(name), tmp_path), 5e-4)


def published_templates():
    """TRL keeps copies of the chat templates of published models."""
    spec = importlib.util.find_spec("trl")
    files = sorted(Path(spec.origin).with_name("chat_templates").glob("*.jinja")) if spec and spec.origin else []
    ours = "deepseek", "gemma3", "glm4", "glm5", "gptoss", "lfm2", "llama3", "olmo", "qwen2_5", "qwen3", "smollm2"
    wanted = [
        file for file in files if file.name.startswith(ours) and not re.search("_vl|training|deepseekv4", file.name)
    ]
    return pytest.mark.parametrize("file", wanted, ids=lambda file: file.stem)


ARGUMENTS = {"city": "Zürich <7>", "days": 3, "units": ["c"]}
SCHEMA = {
    "city": {"type": "string"},
    "days": {"type": "integer"},
    "units": {"type": "array", "items": {"type": "string"}},
}
TOOL = {"name": "weather", "description": "Look é up.", "parameters": {"type": "object", "properties": SCHEMA}}
TOOLS = [{"type": "function", "function": TOOL}]
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " Hi & <b>é</b>\n"},
    {"role": "assistant", "content": "Hello.", "reasoning_content": "Greet."},
    {"role": "user", "content": "Rain?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "No.", "tool_call_id": "1"},
]


@published_templates()
def test_chats_render_as_in_transformers(file, tmp_path):
    ours, compared = sf.load_tokenizer(text.write(tmp_path, file.read_text())), 0
    theirs = pytest.importorskip("transformers").PreTrainedTokenizerFast(
        tokenizer_file=str(tmp_path / "tokenizer.json"),
        bos_token="<s>",
        eos_token="</s>",
        chat_template=file.read_text(),
    )
    options = [{"add_generation_prompt": False}, {"add_generation_prompt": True, "enable_thinking": False}]
    for messages, tools, more in itertools.product([CHAT[1:2], CHAT[:4], CHAT], [None, TOOLS], options):
        try:
            expected = theirs.apply_chat_template(messages, tools, tokenize=False, **more)
        except Exception:
            with pytest.raises(ValueError, match="template failed"):
                ours.chat(messages, tools, **more)
        else:
            assert ours.decode(ours.chat(messages, tools, **more), skip_special_tokens=False) == expected
            compared += 1
    assert compared >= 8


@published_templates()
def test_a_call_that_a_template_writes_is_read_back(file, tmp_path):
    tokenizer = sf.load_tokenizer(text.write(tmp_path, file.read_text()))
    turn = Turn(tokenizer, CHAT, TOOLS, ["weather"], False, True, None, {})
    rendered = tokenizer.decode(turn.ids, skip_special_tokens=False)
    assert "Look é up." in rendered.replace("\\u00e9", "é") and "No." in rendered
    reply = rendered.partition("Rain?")[2].partition("<\uff5ctool▁outputs")[0]  # older DeepSeeks close no single call
    calls = turn.reader().push("</think>" + reply, last=True).calls
    assert [(call.name, json.loads(call.arguments)) for call in calls] == [("weather", ARGUMENTS)], rendered
    for forced in True, False:
        grammar = dataclasses.replace(turn, forced=forced, answer="/yes/").grammar()
        assert not Constraint(grammar, tokenizer._vocabulary, text.VOCAB).problem
