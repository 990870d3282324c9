"""Models from the hub against transformers' `generate`.

The prompts are the first 32 questions of the GSM8K test set, by Cobbe et al. at OpenAI. Their MIT
licence is in data/.
"""

import json

import pytest
import torch
import transformers

import harness
from batchgen import LLM, SamplingParams
from harness import DATA

LINES = (DATA / "gsm8k-sample.jsonl").read_text().splitlines()
QUESTIONS = [json.loads(line)["question"] for line in LINES]
SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"


def assert_same_as_transformers(name, questions, max_tokens):
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(name),
        harness.reference_model(name),
    )
    llm, params = LLM(name, dtype="float32", device="cpu"), SamplingParams(max_tokens=max_tokens)
    if tokenizer.chat_template:
        chats = [[{"role": "user", "content": question}] for question in questions]
        results = llm.chat(chats, params, use_tqdm=False)
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    else:
        results, prompts = harness.generate(llm, questions, params), tokenizer(questions).input_ids

    for prompt, result in zip(prompts, results, strict=True):
        tokens = model.generate(torch.tensor([prompt]), max_new_tokens=max_tokens, do_sample=False)
        expected = tokens[0, len(prompt) :].tolist()
        assert (result.prompt_token_ids, result.outputs[0].token_ids) == (prompt, expected)
        text = tokenizer.decode(
            expected, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        assert result.outputs[0].text == text


@pytest.mark.parametrize("name", [pytest.param(SMOL, marks=pytest.mark.slow), GPT2])
@pytest.mark.parametrize(
    ("count", "max_tokens"), [(2, 12), pytest.param(32, 96, marks=pytest.mark.slow)]
)
def test_greedy_tokens(name, count, max_tokens):
    assert_same_as_transformers(name, QUESTIONS[:count], max_tokens)


@pytest.mark.slow
def test_the_shape_of_opt_125m_as_it_ships(tmp_path):
    """Random float16 weights in pytorch_model.bin alone, with GPT-2's tokenizer."""
    torch.manual_seed(0)
    model = transformers.OPTForCausalLM(transformers.OPTConfig(init_std=0.05)).half()
    assert round(model.num_parameters() / 1e6) == 125
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2)
    tokenizer.add_tokens([f"<extra{index}>" for index in range(50272 - len(tokenizer))])
    tokenizer.save_pretrained(tmp_path)
    assert_same_as_transformers(tmp_path, QUESTIONS[:4], 24)
