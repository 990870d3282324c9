"""Flags that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from batchgen.data.options import BACKEND_VARIABLE
from batchgen.job.source import FORMATS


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
Device = Annotated[
    str, flag("auto, cpu, cuda, cuda:1, a plugin's or another torch device.", metavar="NAME")
]
AttentionBackend = Annotated[
    str | None,
    flag(
        f"auto, flash, triton, sdpa or a plugin's. Default: ${BACKEND_VARIABLE}, or auto.",
        metavar="NAME",
    ),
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
InputFile = Annotated[Path | None, flag("The requests. Default: stdin.", "--input-file", "-i")]
InputFormat = Annotated[
    str | None, flag(f"{', '.join(FORMATS)}. Default: by extension, or jsonl.", metavar="NAME")
]
PromptField = Annotated[
    str | None, flag("The field with the prompt. Others are then data.", metavar="NAME")
]
IdField = Annotated[str | None, flag("The field with the id.", metavar="NAME")]
Template = Annotated[str | None, flag("A prompt with {column} in it, or @file.")]
Chat = Annotated[bool, flag("Send each text prompt as a user's message.", "--chat")]
System = Annotated[str | None, flag("A system message. Implies --chat.")]
ChatTemplate = Annotated[str | None, flag("A Jinja chat template, or its file.")]
ChatTemplateKwargs = Annotated[str | None, flag("Variables for the chat template.", metavar="JSON")]
Truncate = Annotated[str | None, flag("Cut over-long prompts at this end.", metavar="left|right")]
Tokenizer = Annotated[str | None, flag("Another model's tokenizer.", metavar="NAME")]
LoadFormat = Annotated[str, flag("auto, or dummy for random weights.")]
TrustRemoteCode = Annotated[
    bool, flag("Let the tokenizer run code from the model's files.", "--trust-remote-code")
]
Lora = Annotated[
    list[str] | None,
    flag(
        "A PEFT adapter's folder or hub name. With a NAME it is for the lines whose lora field has "
        "that name, and without for the rest. Repeatable.",
        metavar="[NAME=]PATH",
    ),
]
MaxModelLen = Annotated[int | None, flag("The context. Default: the model's.")]
MaxTokens = Annotated[int | None, flag("Most tokens to generate. Default: 256.")]
MinTokens = Annotated[int | None, flag("Tokens to generate before any stop.")]
Samples = Annotated[int | None, flag("Samples for each request.", "--n", "-n")]
Logprobs = Annotated[
    int | None, flag("Report each output token's logprob, and the K likeliest.", metavar="K")
]
PromptLogprobs = Annotated[int | None, flag("The same for the prompt's tokens.", metavar="K")]
ResponseFormat = Annotated[str | None, flag("OpenAI's response_format, or @file.", metavar="JSON")]
StructuredOutputs = Annotated[
    str | None, flag("An object with one of json, regex and choice, or @file.", metavar="JSON")
]
JsonSchema = Annotated[
    str | None, flag("A schema that every output follows, or @file.", metavar="JSON")
]
GenerationConfig = Annotated[
    str, flag("auto takes sampling defaults from the model, and none does not.")
]
