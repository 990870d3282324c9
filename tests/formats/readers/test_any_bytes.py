"""Seeded damage to each format: one result or error for each record, and never a traceback."""

import gzip
import json
import random

import pytest

from batchgen import BatchgenError
from input_files import CLEAN, LAYOUTS, essence, prompts

GOOD = [
    '{"prompt": "ab é", "id": "x", "temperature": 0.5, "logit_bias": {"7": 1}, "stop": ["b"]}',
    '{"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}], "n": 2}',
    '{"prompt_token_ids": [5, 6], "options": {"top_k": 3, "seed": 10}, "note": [1.5, null]}',
    '{"custom_id": "c", "url": "/v1/completions", "body": {"prompt": [[5], "a"], "max_tokens": 2}}',
    '"cd"',
]
BYTES = b'{}[]",:;\\019-. eNu\t\x00\xff\xe2'
VALUES = [
    None,
    True,
    -1,
    0,
    2,
    1.5,
    1e30,
    10**30,
    "",
    "a",
    "3",
    "\ud800",
    [],
    [[]],
    [None],
    {},
    {"a": 1},
]


def damaged(content, rng, alphabet):
    content = bytearray(content)
    for _ in range(rng.randint(0, 3)):
        at = rng.randrange(len(content))
        content[at : at + rng.randint(0, 1)] = rng.choices(alphabet, k=rng.randint(0, 2))
    return bytes(content)


def retyped(value, rng):
    if rng.random() < 0.12:
        return rng.choice(VALUES)
    if isinstance(value, dict):
        return {key: retyped(item, rng) for key, item in value.items()}
    return [retyped(item, rng) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize("count", [1500, pytest.param(30000, marks=pytest.mark.slow)])
def test_each_line_gets_one_strict_result(run, tmp_path, count):
    rng, lines = random.Random(count), [b'"a"']
    for _ in range(count):
        lines.append(damaged(rng.choice(GOOD).encode(), rng, BYTES).strip() or b"?")
        lines.append(json.dumps(retyped(json.loads(rng.choice(GOOD)), rng)).encode())
    status, _, _ = run(b"\n".join(lines), "-o", tmp_path / "out", "--max-model-len", 40)

    results = (tmp_path / "out").read_bytes().decode().splitlines()
    assert status == 3 and len(results) == len(lines)
    failed = 0
    for number, result in enumerate(
        (json.loads(r, parse_constant=pytest.fail) for r in results), 1
    ):
        failed += bool(result["error"])
        if result["error"]:
            assert result["error"]["line"] == number
        else:
            assert result.get("outputs") or result["response"]["body"]["choices"]
    assert len(lines) // 5 < failed < len(lines) * 4 // 5


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_file_gives_a_traceback(read, layout):
    """A few changed bytes spoil a few rows, or the file is refused by name."""
    rng, (name, content) = random.Random(layout), LAYOUTS[layout]
    intact_rows = refused = 0
    for attempt in range(200):
        clean = gzip.compress(content.encode(), mtime=0) if attempt % 6 == 0 else content.encode()
        data = rng.randbytes(200) if attempt % 10 == 1 else damaged(clean, rng, BYTES + b"\n\r")
        try:
            found = essence(read(name, data))
        except BatchgenError as error:
            assert name in str(error) and data != clean
            refused += 1
        else:
            assert found == CLEAN or data != clean
            intact_rows += sum(row in found for row in CLEAN) if data != clean else 0
    assert refused and intact_rows > 30


@pytest.mark.parametrize("indent", [2, None])
def test_a_damaged_array_is_read_as_json_reads_it_or_refused(read, indent):
    rng, accepted = random.Random(0), 0
    element = json.dumps({"prompt": "a {b}", "x": [1, {"y": '"'}]}, indent=indent)
    for _ in range(300):
        at = rng.randrange(1, len(element) - 1)
        changed = element[:at] + rng.choice('"{[\\x ') + element[at:]
        text = f"[\n{element},\n{changed},\n{element}\n]"
        try:
            expected = [row.get("prompt") for row in json.loads(text)]
        except json.JSONDecodeError as error:
            with pytest.raises(BatchgenError, match=f"not valid JSON in line {error.lineno}:"):
                read("a.json", text)
        else:
            assert prompts(read("a.json", text)) == expected
            accepted += 1
    assert accepted > 30
