"""Flags that several commands share."""

import dataclasses
from typing import Annotated, Any

import typer

from batchgen.config import BACKEND_VARIABLE, Options


def flag(meaning: str, *names: str, metavar: str | None = None, **settings: Any) -> Any:
    return typer.Option(*names, help=meaning, metavar=metavar, **settings)


Revision = Annotated[str | None, flag("A branch, tag or commit on the hub.")]
Dtype = Annotated[
    str,
    flag(
        "auto, float32, float16 or bfloat16. auto is the checkpoint's type on a GPU, and float32 "
        "on a CPU.",
        metavar="TYPE",
    ),
]
Device = Annotated[str, flag("auto, cpu, cuda, cuda:1 or another torch device.", metavar="NAME")]
AttentionBackend = Annotated[
    str | None,
    flag(f"auto, flash, triton or sdpa. Default: ${BACKEND_VARIABLE}, or auto.", metavar="NAME"),
]
Deterministic = Annotated[
    bool, flag("Give the same bytes in any batch, or refuse to run.", "--deterministic")
]
MaxNumSeqs = Annotated[
    int | None, flag("Most samples in progress. Default: 1024 on a GPU, 64 on a CPU.")
]
MaxNumBatchedTokens = Annotated[
    int | None, flag("Most tokens in a step. Default: 8192 on a GPU, 1024 on a CPU.")
]
MemoryUtilization = Annotated[
    float, flag("The share to use of a GPU's memory, or of a CPU's available memory.")
]
KvCacheTokens = Annotated[int | None, flag("The cache's size. Default: what memory allows.")]
EnforceEager = Annotated[bool, flag("Use no CUDA graphs.", "--enforce-eager")]
PrefixCaching = Annotated[bool, flag("Reuse the cache for prompts that begin alike.")]
Limit = Annotated[int | None, flag("Run only the first N requests.", metavar="N", min=0)]
Quiet = Annotated[bool, flag("Show only warnings and errors.", "--quiet", "-q")]
Verbose = Annotated[bool, flag("Show the engine's details too.", "--verbose", "-v")]


def options_from(values: dict[str, Any]) -> Options:
    """Pick the options out of a command's parameters."""
    names = {field.name for field in dataclasses.fields(Options)}
    return Options(**{name: value for name, value in values.items() if name in names})
