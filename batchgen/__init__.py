"""Offline batch inference for language models.

The names in `__all__`, `batchgen.plugins` and `batchgen.lm_eval` are the whole Python interface.
Every other submodule is internal, and may change in any release.
"""

from typing import TYPE_CHECKING

from batchgen.protocol.errors import BatchgenError
from batchgen.protocol.request import Result
from batchgen.protocol.sampling_params import SamplingParams

if TYPE_CHECKING:
    from batchgen.llm import LLM

__all__ = ["LLM", "BatchgenError", "Result", "SamplingParams"]
__version__ = "0.4.0"


def __getattr__(name: str) -> object:
    if name == "LLM":  # It imports torch, which `batchgen --help` should not wait for.
        from batchgen.llm import LLM

        return LLM
    raise AttributeError(f"module 'batchgen' has no attribute {name!r}")
