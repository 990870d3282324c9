"""A model whose only tokenizer is Mistral's tekken.json, against Mistral's own library."""

import importlib.resources
import inspect
import json
import shutil
from unittest import mock

import pytest
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from transformers.utils import is_mistral_common_available

from batchgen import SamplingParams
from batchgen.bench.workloads import WORKLOADS
from batchgen.engine.tokenizer_loader import load_tekken
from batchgen.frontend.tokenizer import Tokenizer
from batchgen.protocol.errors import BatchgenError
from harness import generate, start

PUBLISHED = importlib.resources.files("mistral_common") / "data" / "tekken_240718.json"
SIZE = 3000
TEXTS = ["Hello, world!", "  two\n\n\tlines \r\n", "naïve 日本語 🙂", "1234567 isn't x=y"]
TURNS = [("user", "Hi"), ("assistant", "Hello."), ("user", "And you?")]
MESSAGES = [dict(role=role, content=content) for role, content in TURNS]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ '[INST]' + m.content + '[/INST]' if m.role == 'user' else m.content + eos_token }}"
    "{% endfor %}"
)


def write_tekken(folder, size):
    """The published file's first tokens. Like newer files, it lists its special tokens."""
    tekken = json.loads(PUBLISHED.read_bytes())
    tekken["vocab"], tekken["config"]["default_vocab_size"] = tekken["vocab"][:size], size
    tekken["special_tokens"] = Tekkenizer.DEPRECATED_SPECIAL_TOKENS
    (folder / "tekken.json").write_text(json.dumps(tekken))
    return folder / "tekken.json"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tekken")
    sizes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, vocab_size=SIZE)
    config = dict(model_type="mistral", num_attention_heads=1, num_key_value_heads=1, **sizes)
    (folder / "config.json").write_text(json.dumps(config | dict(eos_token_id=None)))
    write_tekken(folder, SIZE)
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    return start(folder, load_format="dummy")


@pytest.fixture(scope="module")
def mistral(folder):
    return MistralTokenizer.from_file(folder / "tekken.json")


@pytest.mark.filterwarnings("ignore:Using the tokenizer's special token policy")
def test_text_in_and_out(llm, mistral):
    tekkenizer = mistral.instruct_tokenizer.tokenizer
    params = SamplingParams(max_tokens=12, temperature=1, allowed_token_ids=[*range(1300, 1400)])
    for text, result in zip(TEXTS, generate(llm, TEXTS, params), strict=True):
        assert result.prompt_token_ids == tekkenizer.encode(text, bos=True, eos=False)
        assert result.outputs[0].text == tekkenizer.decode(result.outputs[0].token_ids)


def test_the_end_token_and_a_stop_string(llm, mistral):
    tekkenizer = mistral.instruct_tokenizer.tokenizer
    ends = SamplingParams(logit_bias={tekkenizer.eos_id: 100})
    stops = SamplingParams(logit_bias={tekkenizer.encode("ab", False, False)[0]: 100}, stop="ba")
    outputs = [result.outputs[0] for result in generate(llm, ["a", "a"], [ends, stops])]
    assert [(o.text, o.finish_reason) for o in outputs] == [("", "stop"), ("a", "stop")]


def test_a_grammar(llm):
    params = SamplingParams(structured_outputs={"regex": "é[0-9]{3} 日本"}, temperature=1)
    output = generate(llm, ["a"], params)[0].outputs[0]
    assert (output.text[0], output.text[4:], output.finish_reason) == ("é", " 日本", "stop")
    assert output.text[1:4].isdigit()


def assert_chats_as_mistral(llm, mistral):
    [result] = llm.chat(MESSAGES, SamplingParams(max_tokens=1), use_tqdm=False)
    expected = mistral.encode_chat_completion(ChatCompletionRequest(messages=MESSAGES))
    assert result.prompt_token_ids == expected.tokens


def test_chat_with_a_template_beside_it(folder, mistral, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "model")
    (copy / "chat_template.jinja").write_text(TEMPLATE)
    assert_chats_as_mistral(start(copy, load_format="dummy"), mistral)


@pytest.mark.skipif(not is_mistral_common_available(), reason="needs a later mistral-common")
def test_chat_with_the_template_of_mistrals_library(llm, mistral):
    assert_chats_as_mistral(llm, mistral)


@pytest.fixture
def without_the_library():
    module = "transformers.integrations.mistral.tokenizer"
    with (
        mock.patch(f"{module}.is_mistral_common_available", return_value=False),
        mock.patch(f"{module}.requires_backends", side_effect=ImportError),
    ):
        yield


def test_chat_with_no_template(folder, without_the_library):
    [result] = start(folder, load_format="dummy").chat(MESSAGES, use_tqdm=False)
    assert "--chat-template" in result.error.message


def test_files_that_cannot_be_read(tmp_path, without_the_library):
    with pytest.raises(BatchgenError, match=r"special tokens: pip install 'batchgen\[mistral\]'"):
        load_tekken("model", PUBLISHED)
    (tmp_path / "tekken.json").write_text("{}")
    with pytest.raises(BatchgenError, match=r"cannot load tekken\.json of model"):
        load_tekken("model", tmp_path / "tekken.json")


def test_mistrals_own_layout_of_weights_is_refused(tmp_path):
    for name in ("params.json", "consolidated.safetensors", "tekken.json"):
        (tmp_path / name).write_text("{}")
    with pytest.raises(BatchgenError, match=r"params\.json.*transformers"):
        start(tmp_path)


@pytest.mark.slow
def test_the_whole_vocabulary(tmp_path):
    path = write_tekken(tmp_path, 2**17)
    ours, theirs = Tokenizer(load_tekken("model", path)), Tekkenizer.from_file(path)
    questions = [item.prompt["messages"][0]["content"] for item in WORKLOADS["sampled"].items()]
    for text in [*TEXTS, *questions, inspect.getsource(json.decoder)]:
        tokens = ours.encode(text)
        assert tokens == theirs.encode(text, bos=True, eos=False)
        assert ours.continuation(tokens, 0, len(tokens)) == text
    # As in every other tokenizer, and unlike in Mistral's, a spelt-out special token is that token.
    assert ours.encode_bare("</s>") == [theirs.eos_id]
