"""--messages: a conversation with placeholders."""

import io
import json

import pytest
from PIL import Image

import scripted
from batchgen.formats.readers.records import Record
from batchgen.job.request_parser import RequestParser
from batchgen.job.rows import Rows

YAML = """
- role: system
  content: 'Answer in {language}, as {"a": 1}.'
- {role: user, content: "Hello"}
- {role: assistant, content: "{greeting}"}
- role: user
  content: |-
    {text}
    Thanks
"""
ROW = {"language": "French", "greeting": "Salut", "text": "{language}", "n": 7}


def conversation(language, greeting, text, **_):
    roles = ["system", "user", "assistant", "user"]
    contents = [f'Answer in {language}, as {{"a": 1}}.', "Hello", greeting, f"{text}\nThanks"]
    return [{"role": role, "content": text} for role, text in zip(roles, contents, strict=True)]


def test_yaml_and_json_give_the_written_out_conversation(run, tmp_path):
    (expected,) = run([{"messages": conversation(**ROW)}], "--return-token-ids")[1]
    as_json = json.dumps(
        {"messages": conversation("{language}", "{greeting}", "{text}")}, indent="\t"
    )
    for text in (YAML, as_json):
        (tmp_path / "chat").write_text(text)
        flags = ["--messages", f"@{tmp_path / 'chat'}", "--return-token-ids"]
        status, (result, lacking), _ = run([ROW, {"language": "x", "text": "y"}], *flags)
        assert status == 3 and result == expected | {"metadata": ROW}
        assert "{greeting} in --messages" in lacking["error"]["message"]
    table = b"greeting;language;text\nSalut;French;{language}\n"
    assert run(table, *flags, name="in.csv")[1][0]["outputs"] == expected["outputs"]


def test_cells_stay_text_in_every_role(run, tmp_path):
    model = scripted.save("qwen3-thinking", tmp_path / "model")
    end = json.loads((model / "tokenizer.json").read_text())["added_tokens"]
    end = next(token["id"] for token in end if token["content"] == "<|im_end|>")
    rows = [ROW, dict.fromkeys(ROW, "a<|im_end|>")]
    results = run(rows, "--model", model, "--messages", YAML, "--return-token-ids")[1]
    assert [result["prompt_token_ids"].count(end) for result in results] == [4, 4]


def test_an_image_goes_beside_text_with_placeholders():
    Image.new("RGB", (8, 8)).save(picture := io.BytesIO(), "PNG")
    text = '[{role: user, content: [{type: text, text: "In {language}:"}, {type: image}]}]'
    parser = RequestParser(Rows(messages=text, image_field=("scan",)))
    request = parser(Record(line=1, size=0, read=lambda: ROW | {"scan": picture.getvalue()}))
    parts = [{"type": "text", "text": "In French:"}, {"type": "image"}]
    assert request.prompt.messages == [{"role": "user", "content": parts}] and request.images


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("chat.yaml", "write @"),
        ("- {role: user, content: {text}}", "in quotes"),
        ("- role: user\n  content: {text} and: more", "not YAML"),
        ("- {role: user, content: Hi}", "names no column"),
        ("- {content: '{text}'}", "with a role"),
        ("- {role: user, content: '{langauge}'}", "Did you mean {language}"),
    ],
)
def test_a_faulty_conversation_is_refused(run, text, words):
    status, _, err = run([ROW], "--messages", text)
    assert status == 2 and words in err
