"""The calls that vLLM's offline examples make work, or say what to write."""

import re

import pydantic
import pytest

from batchgen import LLM, SamplingParams, StructuredOutputsParams

GBNF = """
# A comment
root ::= verb " " thing ("!" | ".")
verb ::= "open" | "shut"
thing ::= "door_" [1-3]
"""
LARK = 'start: VERB " door_" /[1-3]/ ("!" | ".")\nVERB: "open" | "shut"'


@pytest.fixture(scope="module")
def llm(checkpoint):
    return LLM(model=checkpoint(), device="cpu", max_model_len=100, gpu_memory_utilization=0.4)


def text_for(llm, **form):
    structured = StructuredOutputsParams(**form)
    params = SamplingParams(structured_outputs=structured, temperature=1, max_tokens=90)
    return llm.generate(prompts="Say:", sampling_params=params)[0].outputs[0].text


def test_structured_outputs(llm):
    class Door(pydantic.BaseModel, extra="forbid"):
        shut: bool

    assert text_for(llm, choice=["up", "down"], regex=None) in ("up", "down")
    assert re.fullmatch(r"\d@\d\.org", text_for(llm, regex=r"[0-9]@[0-9]\.org"))
    Door.model_validate_json(text_for(llm, json=Door.model_json_schema()))
    assert text_for(llm, json_object=True).startswith("{")
    for grammar in (GBNF, LARK) * 3:
        assert re.fullmatch(r"(open|shut) door_[1-3][!.]", text_for(llm, grammar=grammar))
    with pytest.raises(ValueError, match="structural_tag"):
        StructuredOutputsParams(structural_tag="{}")


def test_chat_and_prefix_caching(llm, checkpoint):
    params = llm.get_default_sampling_params()
    params.max_tokens = 5
    chats = [[{"role": "user", "content": "a" * 50 + end}] for end in "bc"]
    plain = LLM(model=checkpoint(), device="cpu", enable_prefix_caching=False)
    llm.chat(chats[0], params, use_tqdm=False)
    cached, fresh = (
        one.chat(chats, params, use_tqdm=True, chat_template=None) for one in (llm, plain)
    )
    assert [(r.prompt, r.outputs[0].text) for r in cached] == [
        (r.prompt, r.outputs[0].text) for r in fresh
    ]
    assert cached[0].outputs[0].token_ids and "a" * 50 in cached[0].prompt


def test_a_logprob_by_token_id(llm):
    params = SamplingParams(max_tokens=4, logprobs=2, prompt_logprobs=0, logit_bias={9: 100})
    (result,) = llm.generate("abc", params)
    output = result.outputs[0]
    for token, entry in zip(output.token_ids, output.logprobs, strict=True):
        best = entry.top[0]
        assert entry[token].logprob == entry.logprob and entry[token].decoded_token == entry.token
        assert entry[best.token_id] == (best.logprob, 1, best.token)
        assert [*entry] == [*dict(entry)] == [token, best.token_id, entry.top[1].token_id]
        assert token in entry and -1 not in entry and entry.get(-1) is None and len(entry) == 3
        assert [one.rank for one in entry.values()] == [None, 1, 2]
    assert result.prompt_logprobs[-1][result.prompt_token_ids[-1]].logprob < 0


@pytest.mark.parametrize(
    ("statement", "remedy"),
    [
        ("from batchgen import LLM, EngineArgs", "argparse"),
        ("from batchgen.utils.argparse_utils import FlexibleArgumentParser", "argparse"),
        ("from batchgen.distributed import cleanup_dist_env_and_memory", "del llm"),
        ("from batchgen.sampling_params import GuidedDecodingParams", "StructuredOutputsParams"),
    ],
)
def test_an_import_that_only_vllm_has_says_what_to_write(statement, remedy):
    with pytest.raises(ImportError, match=remedy):
        exec(statement)
