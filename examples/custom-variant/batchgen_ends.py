"""Attend only to a text's first 4 tokens and its latest 32. The tiles between are never loaded.

pip install ./examples/custom-variant
batchgen run --attention-backend ends --model HuggingFaceTB/SmolLM2-135M-Instruct --prompt Hello
"""

import triton
import triton.language as tl

from batchgen.plugins import Rule, Variant, VariantBackend


@triton.jit
def first_and_latest(query: tl.tensor, key: tl.tensor, latest: tl.tensor) -> tl.tensor:
    return (key < 4) | (query - key < latest)


class EndsBackend(VariantBackend):
    def variant(self, rule: Rule) -> Variant:
        return Variant(mask=first_and_latest, mask_arg=32)
