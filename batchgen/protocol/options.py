"""The options of the model and the engine. Each field is a flag, and a keyword of `LLM`."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from msgspec import Meta

from batchgen.protocol.defaults import Defaults
from batchgen.protocol.errors import RequestError, UsageError, shown
from batchgen.protocol.pooling import PoolingMode
from batchgen.protocol.schema import (
    ENGINE,
    MODEL,
    POOLING,
    PROMPTS,
    REASONING,
    SAMPLING,
    SCALING,
    Flag,
    check_fields,
)

BACKEND_VARIABLE = "BATCHGEN_ATTENTION_BACKEND"
# For tests: each rank's GPU. "0,0" puts two on one, and "0" runs one rank through NCCL.
RANK_GPUS_VARIABLE = "BATCHGEN_RANK_GPUS"
BACKENDS = ("flash", "triton", "cpu", "sdpa")  # in order of preference
FLASHINFER = "flashinfer"  # It comes with batchgen, and is otherwise like a plugin's backend.
PREDICTION_HEAD = "mtp"  # as `draft_model`
UNNAMED = ""  # the key of the adapter for requests that name none
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")  # in order of preference
_DTYPES = ("auto", "float32", "float16", "bfloat16")
_DTYPE_ALIASES = {
    "fp32": "float32",
    "float": "float32",
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
}
_POSITIVE = Meta(ge=1)
# Marks a field that cannot change a result. A job refuses to resume when any other option has
# changed, so a new option cannot mix results by oversight.
HARMLESS = {"harmless": True}


def _harmless(default: object) -> Any:
    return field(default=default, metadata=HARMLESS)


def _dtype(name: str, value: object) -> str:
    text = str(value).removeprefix("torch.")
    return one_of(flag_name(name), _DTYPE_ALIASES.get(text, text), _DTYPES)


def _device(name: str, value: object) -> str:
    return str(value)  # It may be a `torch.device`.


def _adapters(name: str, value: object) -> dict[str, str]:
    named = value if isinstance(value, Mapping) else {} if value is None else {UNNAMED: value}
    paths = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in named.items()}
    if not all(isinstance(k, str) and isinstance(v, str) and v for k, v in paths.items()):
        raise RequestError(f"{name} must be a path, or names with their paths, not {shown(value)}")
    return dict(sorted(paths.items()))  # Their order decides the order of sums.


@dataclass(kw_only=True)
class Options:
    """`None` means the model's or the device's default. See schema.py for the annotations."""

    model: Annotated[str, Flag(MODEL, "A model's name on the hub, or its folder.", "NAME")]
    revision: Annotated[str | None, Flag(MODEL, "A branch, tag or commit.", "NAME")] = None
    tokenizer: Annotated[str | None, Flag(MODEL, "Use another model's tokenizer.", "NAME")] = None
    dtype: Annotated[
        str,
        _dtype,
        Flag(
            MODEL,
            "float32, float16, bfloat16, or auto: on a GPU the checkpoint's type, with any FP8 "
            "that it declares, and on a CPU float32.",
            "TYPE",
        ),
    ] = "auto"
    device: Annotated[
        str, _device, Flag(MODEL, "cpu, cuda, cuda:1, or another torch or plugin device.", "NAME")
    ] = "auto"
    load_format: Annotated[
        Literal["auto", "dummy"], Flag(MODEL, "auto, or dummy for random weights.", "NAME")
    ] = "auto"
    trust_remote_code: Annotated[
        bool, Flag(MODEL, "Let the tokenizer run code from the model's files.")
    ] = False
    lora: Annotated[
        dict[str, str],
        _adapters,
        Flag(
            MODEL,
            "A PEFT adapter's folder or hub name. With a NAME, it applies to requests whose lora "
            "field is that name. Without one, it applies to all others.",
            "[NAME=]PATH",
            repeatable=True,
        ),
    ] = field(default_factory=dict)
    convert: Annotated[
        Literal["auto", "none", "embed", "classify"],
        Flag(MODEL, "Use the model to embed, to classify, or with none to generate.", "NAME"),
    ] = "auto"

    pooling: Annotated[
        PoolingMode | None,
        Flag(POOLING, "mean, cls, last, max, mean_sqrt_len or weighted_mean.", "NAME"),
    ] = None
    normalize: Annotated[
        bool | None, Flag(POOLING, "Scale each vector to length 1.", negatable=True)
    ] = None
    dimensions: Annotated[
        int | None, _POSITIVE, Flag(POOLING, "Keep the first N numbers, and then normalise.")
    ] = None
    prompt_name: Annotated[
        str | None, Flag(POOLING, "Put this prompt of the model's before each text.", "NAME")
    ] = None

    attention_backend: Annotated[
        str | None,
        Flag(
            ENGINE,
            "auto, flash, flashinfer, triton, cpu, sdpa, or a plugin's backend. "
            f"Default: ${BACKEND_VARIABLE}, or auto.",
            "NAME",
        ),
    ] = None
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8"],
        Flag(
            ENGINE,
            "fp8 halves the KV cache, on a GPU. auto is the run's type, or under --dtype auto what "
            "the checkpoint declares.",
            "auto|fp8",
        ),
    ] = "auto"
    deterministic: Annotated[
        bool, Flag(ENGINE, "Require batch invariance: the same bytes in any batch.")
    ] = False
    max_model_len: Annotated[
        int | None, _POSITIVE, Flag(ENGINE, "The context length in tokens. Default: the model's.")
    ] = None
    max_num_seqs: Annotated[
        int | None,
        _POSITIVE,
        Flag(ENGINE, "Maximum sequences in a batch. Default: 1024 on a GPU, 64 on a CPU."),
    ] = _harmless(None)
    max_num_batched_tokens: Annotated[
        int | None,
        _POSITIVE,
        Flag(ENGINE, "Maximum tokens in a step. Default: 8192 on a GPU, 1024 on a CPU."),
    ] = _harmless(None)
    gpu_memory_utilization: Annotated[
        float,
        Meta(gt=0, le=1),
        Flag(ENGINE, "The fraction to use of GPU memory, or on a CPU of available RAM.", "SHARE"),
    ] = _harmless(0.9)
    cpu_offload_gb: Annotated[
        float, Meta(ge=0, le=2**30), Flag(ENGINE, "Keep this many GiB of weights in RAM.", "GIB")
    ] = _harmless(0)
    kv_cache_tokens: Annotated[
        int | None, _POSITIVE, Flag(ENGINE, "The KV cache's size. Default: what memory allows.")
    ] = _harmless(None)
    enforce_eager: Annotated[bool, Flag(ENGINE, "Do not use CUDA graphs.")] = _harmless(False)
    enable_prefix_caching: Annotated[
        bool, Flag(ENGINE, "Reuse the KV cache for prompts that share a prefix.", negatable=True)
    ] = _harmless(True)
    speculate: Annotated[
        bool | None,
        Flag(
            ENGINE,
            "Propose draft tokens from repeated text, and verify several in a step. "
            "Default: on when the run is batch-invariant.",
            negatable=True,
        ),
    ] = _harmless(None)
    draft_model: Annotated[
        str | None,
        Flag(
            ENGINE,
            "A smaller model with the same vocabulary, or mtp for the checkpoint's own prediction "
            "head, to propose draft tokens.",
            "NAME",
        ),
    ] = _harmless(None)
    tensor_parallel_size: Annotated[
        int,
        _POSITIVE,
        Flag(SCALING, "Split the model among N GPUs.", names=("--tensor-parallel-size", "-tp")),
    ] = _harmless(1)

    seed: Annotated[int, Flag(SAMPLING, "The seed for requests that have none of their own.")] = 0
    truncate: Annotated[
        Literal["left", "right"] | None,
        Flag(PROMPTS, "Cut prompts that are too long, at this end.", "left|right"),
    ] = None
    generation_config: Annotated[
        Literal["auto", "none"],
        Flag(SAMPLING, "auto takes sampling defaults from the model. none ignores them.", "NAME"),
    ] = "auto"
    chat_template: Annotated[
        str | None, Flag(PROMPTS, "A Jinja chat template, or the path of one.", "TEXT")
    ] = None
    chat_template_kwargs: Annotated[
        Mapping[str, Any] | None, Flag(PROMPTS, "Variables for the chat template.", "JSON")
    ] = None
    mm_processor_kwargs: Annotated[
        Mapping[str, Any] | None, Flag(PROMPTS, "Settings of the model's image processor.", "JSON")
    ] = None
    reasoning_parser: Annotated[
        str | None,
        Flag(
            REASONING,
            "How to split the reasoning from the answer: auto, or a format such as qwen3. "
            "none keeps the whole reply in the text. Default: auto.",
            "NAME",
        ),
    ] = None
    tool_call_parser: Annotated[
        str,
        Flag(REASONING, "How to read tool calls: auto, none, or a format such as hermes.", "NAME"),
    ] = "auto"
    # No flag sets these. A manifest stores them apart from the settings.
    defaults: Defaults = field(default_factory=Defaults, metadata=HARMLESS)

    def __post_init__(self) -> None:
        if self.attention_backend is None:
            self.attention_backend = os.environ.get(BACKEND_VARIABLE) or "auto"
        with as_flag_errors():
            check_fields(self)


def non_defaults(instance: Any, but: Collection[str] = ()) -> dict[str, Any]:
    """A dataclass's fields that differ from their default, and are neither `HARMLESS` nor in `but`.

    Manifests and journal keys are made from these, so they do not change when a field is added.
    """
    defaults = _defaults_of(instance.__class__, tuple(but)).items()
    return {name: value for name, usual in defaults if (value := getattr(instance, name)) != usual}


@functools.cache
def _defaults_of(schema: Any, but: tuple[str, ...]) -> dict[str, Any]:
    return {
        one.name: one.default_factory() if callable(one.default_factory) else one.default
        for one in dataclasses.fields(schema)
        if one.name not in but and one.metadata != HARMLESS
    }


def flag_name(name: str) -> str:
    return "--choice" if name == "score_choices" else "--" + name.replace("_", "-")


@contextlib.contextmanager
def as_flag_errors(names: Collection[str] | None = None) -> Iterator[None]:
    """Turns an error that begins with a field's name into a usage error that names its flag.

    If `names` is given, an error that begins with any other word keeps its text.
    """
    try:
        yield
    except RequestError as error:
        name, _, rest = str(error).partition(" ")
        subject = flag_name(name) if names is None or name in names else name
        raise UsageError(f"{subject} {rest}") from None


def one_of(name: str, value: str, choices: Collection[str]) -> str:
    if value not in choices:
        raise UsageError(f"{name} must be one of {', '.join(choices)}; not {shown(value)}")
    return value
