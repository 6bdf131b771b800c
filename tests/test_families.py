"""Parity with transformers."""

import jax
import numpy as np
import pytest

import scanfold as sf
from tests import tiny
from tests.support import GREEDY, assert_close

PUBLISHED = ["smollm2"]


@jax.jit
def token_by_token(model, tokens):
    def one(state, token):
        logits, state = sf.step(model, state, token[:, None])
        return state, logits

    return jax.lax.scan(one, sf.init_state(model, 2, tiny.LENGTH), tokens.T)[1].swapaxes(0, 1)


@jax.jit
def whole(model, tokens):
    return sf.step(model, sf.init_state(model, 2, tiny.LENGTH), tokens, all_logits=True)[0]


@pytest.mark.parametrize("name", tiny.names())
@pytest.mark.parametrize("kernels", ["native", "reference"])
@pytest.mark.parametrize("run", [whole, token_by_token])
def test_logits_match_transformers(model_of, name, kernels, run):
    logits = np.array(run(model_of(name, kernels), tiny.prompts()))
    assert_close(logits[:, tiny.POSITIONS], tiny.expected_logits(name), 5e-4)


@pytest.mark.network
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_model_answers_as_in_transformers(name):
    expected = tiny.description(name)
    model, tokenizer = sf.load(expected["repo"], dtype="float32"), sf.load_tokenizer(expected["repo"])
    chat = [{"role": "user", "content": expected["question"]}]
    prompt = tokenizer.chat(chat) if tokenizer.has_chat_template else tokenizer.encode(expected["question"])
    assert prompt == expected["prompt"]
    out = sf.generate(model, sf.init_state(model), [prompt], max_new_tokens=32, sampling=GREEDY, stop=())
    assert out.tokens[0].tolist() == expected["reply"]
    assert_close(out.logprobs[0], expected["logprobs"], 5e-4)
    assert tokenizer.decode(out.tokens[0]) == expected["text"]
