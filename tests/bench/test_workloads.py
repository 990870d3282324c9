"""Published figures stay comparable only while the workloads stay the same."""

import pytest

from batchgen.bench.workloads import WORKLOADS, roofline_seconds


@pytest.mark.parametrize(
    ("name", "tokens_out", "float32", "bfloat16"),
    [
        ("chat", 133966, 13820, 27681),
        ("large", 19610, 4805, 9633),
        ("fewshot", 145821, 52877, 113708),
    ],
)
def test_sizes_and_rooflines(name, tokens_out, float32, bfloat16):
    items = WORKLOADS[name].items()
    assert sum(item.output_tokens for item in items) == tokens_out
    for dtype, speed in (("float32", float32), ("bfloat16", bfloat16)):
        assert round(tokens_out / roofline_seconds(WORKLOADS[name], items, dtype)) == speed
