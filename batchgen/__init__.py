"""Offline batch inference for language models.

The names in `__all__`, `batchgen.plugins` and `batchgen.lm_eval` are the whole Python interface.
Every other submodule is internal, and may change in any release.
"""

import sys
from typing import TYPE_CHECKING

from batchgen.protocol.constraints import StructuredOutputsParams
from batchgen.protocol.errors import BatchgenError
from batchgen.protocol.request import Result
from batchgen.protocol.sampling_params import SamplingParams
from batchgen.protocol.vllm_arguments import MissingModuleAdvice

if TYPE_CHECKING:
    from batchgen.llm import LLM

__all__ = ["LLM", "BatchgenError", "Result", "SamplingParams", "StructuredOutputsParams"]
__version__ = "0.4.0"

sys.meta_path.append(MissingModuleAdvice)  # `from batchgen import X` also looks for a module X.


def __getattr__(name: str) -> object:
    if name == "LLM":  # It imports torch, which `batchgen --help` should not wait for.
        from batchgen.llm import LLM

        return LLM
    raise AttributeError(f"module 'batchgen' has no attribute {name!r}")
