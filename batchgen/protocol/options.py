"""What a user can choose about the model and the engine, as plain data."""

import dataclasses
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from batchgen.protocol.defaults import Defaults
from batchgen.protocol.errors import UsageError, shown

BACKEND_VARIABLE = "BATCHGEN_ATTENTION_BACKEND"
BACKENDS = ("flash", "triton", "sdpa")  # in order of preference
FLASHINFER = "flashinfer"  # It comes with batchgen, and is otherwise like a plugin's backend.
UNNAMED = ""  # the key of the adapter for requests that name none
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")  # in order of preference
_DTYPES = {
    "auto": "auto",
    "float32": "float32",
    "float16": "float16",
    "bfloat16": "bfloat16",
    "fp32": "float32",
    "float": "float32",
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
}
# Marks an option that decides only how the work is done. A job refuses to resume when any other
# option has changed, so one that nobody has thought about cannot mix results.
HARMLESS = {"harmless": True}
_SIZES = ("max_model_len", "max_num_seqs", "max_num_batched_tokens", "kv_cache_tokens")
_SWITCHES = ("trust_remote_code", "deterministic", "enforce_eager", "enable_prefix_caching")


@dataclass(kw_only=True)
class Options:
    """Each field is the flag of the same name. `None` means the model's or the device's default."""

    model: str
    revision: str | None = None
    tokenizer: str | None = None
    dtype: str = "auto"
    device: str = "auto"
    load_format: str = "auto"
    trust_remote_code: bool = False
    lora: dict[str, str] = field(default_factory=dict)  # each adapter's folder or hub name
    attention_backend: str | None = None
    deterministic: bool = False
    max_model_len: int | None = None
    max_num_seqs: int | None = field(default=None, metadata=HARMLESS)
    max_num_batched_tokens: int | None = field(default=None, metadata=HARMLESS)
    gpu_memory_utilization: float = field(default=0.9, metadata=HARMLESS)
    cpu_offload_gb: float = field(default=0, metadata=HARMLESS)  # in GiB, as in vLLM
    kv_cache_tokens: int | None = field(default=None, metadata=HARMLESS)
    enforce_eager: bool = field(default=False, metadata=HARMLESS)
    enable_prefix_caching: bool = field(default=True, metadata=HARMLESS)
    # None is on wherever results are batch-invariant.
    speculate: bool | None = field(default=None, metadata=HARMLESS)
    seed: int = 0
    truncate: str | None = None
    generation_config: str = "auto"
    chat_template: str | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    reasoning_parser: str | None = None
    tool_call_parser: str = "auto"
    # No flag sets these. A manifest stores them apart from the settings.
    defaults: Defaults = field(default_factory=Defaults, metadata=HARMLESS)

    def __post_init__(self) -> None:
        self.dtype = _DTYPES[one_of("--dtype", str(self.dtype).removeprefix("torch."), _DTYPES)]
        one_of("--load-format", self.load_format, ("auto", "dummy"))
        one_of("--generation-config", self.generation_config, ("auto", "none"))
        if self.truncate is not None:
            one_of("--truncate", self.truncate, ("left", "right"))
        if self.attention_backend is None:
            self.attention_backend = os.environ.get(BACKEND_VARIABLE) or "auto"
        is_name = isinstance(self.attention_backend, str)  # Plugins add names, so more comes later.
        self._require("attention_backend", is_name, "a backend's name")

        for name in _SIZES:
            size = getattr(self, name)
            self._require(name, size is None or (type(size) is int and size > 0), "1 or more")
        for name in _SWITCHES:
            self._require(name, isinstance(getattr(self, name), bool), "True or False")
        self._require("speculate", isinstance(self.speculate, bool | None), "True, False or None")
        share = self.gpu_memory_utilization
        fits = isinstance(share, int | float) and 0 < share <= 1
        self._require("gpu_memory_utilization", fits, "above 0 and at most 1")
        is_size = type(self.cpu_offload_gb) in (int, float) and 0 <= self.cpu_offload_gb < 2**30
        self._require("cpu_offload_gb", is_size, "a number of GiB, 0 or more")
        self._require("seed", type(self.seed) is int, "an integer")
        mapping = isinstance(self.chat_template_kwargs, Mapping | None)
        self._require("chat_template_kwargs", mapping, "a JSON object")
        are_paths = all(
            isinstance(k, str) and isinstance(v, str) and v for k, v in self.lora.items()
        )
        self._require("lora", are_paths, "a path, or names with their paths")
        self.lora = dict(sorted(self.lora.items()))  # Their order decides the order of sums.

    def _require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise UsageError(
                f"{flag_name(name)} must be {wanted}, not {shown(getattr(self, name))}"
            )


def non_defaults(instance: Any, but: Collection[str] = ()) -> dict[str, Any]:
    """A dataclass's fields that are off their default, and are neither `HARMLESS` nor in `but`.

    What is stored of a job is made from these, so it does not change when a field is added.
    """
    found = {}
    for one in dataclasses.fields(instance):
        if one.name not in but and one.metadata != HARMLESS:
            factory, value = one.default_factory, getattr(instance, one.name)
            if value != (one.default if factory is dataclasses.MISSING else factory()):
                found[one.name] = value
    return found


def flag_name(name: str) -> str:
    return "--choice" if name == "score_choices" else "--" + name.replace("_", "-")


def one_of(name: str, value: str, choices: Collection[str]) -> str:
    if value not in choices:
        raise UsageError(f"{name} must be one of {', '.join(choices)}; not {shown(value)}")
    return value
