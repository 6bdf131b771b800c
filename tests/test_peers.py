"""What we write, read by transformers and PEFT themselves. `.ci/full peers` installs them."""

import jax
import numpy as np
import pytest

import scanfold as sf
from tests import tiny
from tests.support import assert_close
from tests.test_training import add, last_logits, like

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
