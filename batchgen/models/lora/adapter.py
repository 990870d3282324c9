"""Read a PEFT adapter from a folder or the hub. Unsupported options are refused here."""

import logging
import math
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
import torch

from batchgen.models.loader.checkpoint import absent, by_plain_name, require_floats
from batchgen.models.loader.files import ModelFiles, read_json
from batchgen.models.loader.tensor_files import tensor_readers
from batchgen.models.loader.weight_files import weight_files
from batchgen.protocol.errors import BatchgenError, shown
from batchgen.protocol.options import ADAPTER_CONFIG, ADAPTER_WEIGHTS

log = logging.getLogger("batchgen")

T = TypeVar("T")

# These change nothing once training is over, or only qualify something that is refused.
_HARMLESS = (
    "auto_mapping",
    "base_model_name_or_path",
    "revision",
    "peft_version",
    "inference_mode",
    "runtime_config",
    "lora_dropout",
    "fan_in_fan_out",  # This is the base weight's layout. A and B are stored the same either way.
    "merge_weights",
    "ensure_weight_tying",
    "megatron_core",
    "qalora_group_size",
    "astra_config",
    "corda_config",
    "eva_config",
    "loftq_config",
    "lora_ga_config",
)
_ONLY: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    # Other initialisations, such as PiSSA, also change the base weights.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal", "mica", "nora"),
}
MERGE = "Merge it into the model with peft's merge_and_unload, and run that."

_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<side>[AB])\.weight")
_UNSUPPORTED = {
    "an embedding": re.compile(r"(^|\.)(embed_(tokens\w*|in|positions)|wte|wpe)\."),
    "the output head": re.compile(r"(^|\.)(lm_head|embed_out)\."),
    "a mixture of experts": re.compile(r"\.(experts|router|gate)\."),
}
_VISION = re.compile(
    r"(^|\.)(vision_(tower|model|embedder)|visual|embed_vision|multi_modal_projector|connector)\."
)
_AUDIO = re.compile(r"(^|\.)(audio_tower|embed_audio)\.")

_Rank = Annotated[int, msgspec.Meta(gt=0)]
_Alpha = Annotated[float, msgspec.Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
_Selection = str | list[str]  # a pattern for the whole name, or the ends of names


class _PeftOptions(msgspec.Struct, kw_only=True):
    """The options that decide the arithmetic. A list of layers or patterns may be a single one."""

    r: _Rank = 8
    lora_alpha: _Alpha = 8
    use_rslora: bool | None = None
    rank_pattern: dict[str, _Rank] | None = None
    alpha_pattern: dict[str, _Alpha] | None = None
    target_modules: _Selection
    exclude_modules: _Selection | None = None
    layers_to_transform: int | list[int] | None = None
    layers_pattern: str | list[str] | None = None

    def __post_init__(self) -> None:
        patterns = {
            "rank_pattern": self.rank_pattern or (),
            "alpha_pattern": self.alpha_pattern or (),
            "layers_pattern": _listed(self.layers_pattern),
        }
        for name in ("target_modules", "exclude_modules"):
            if isinstance(selection := getattr(self, name), str):
                patterns[name] = [selection]
        for name, texts in patterns.items():
            try:
                for text in texts:
                    re.compile(text)
            except re.error as error:
                raise ValueError(f"{name} is not a regular expression ({error})") from None


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


class LoraConfig:
    """Modules are named in full, as the model that was trained named them."""

    def __init__(self, values: dict[str, Any], adapter: str) -> None:
        if not values.get("peft_type"):
            raise BatchgenError(f"the config of the adapter {adapter} has no peft_type")
        known = (*_PeftOptions.__struct_fields__, *_HARMLESS)
        # An option that is unknown here is off if it is null, false or empty, as all of peft's are.
        refused = [
            f"{name} to {shown(value)}"
            for name, value in values.items()
            if value and name not in known and value not in _ONLY.get(name, ())
        ]
        if refused:
            raise BatchgenError(
                f"the adapter {adapter} sets {' and '.join(refused)}, which is not supported. "
                + MERGE
            )
        try:
            self._options = msgspec.convert(values, _PeftOptions)
        except msgspec.ValidationError as error:
            raise BatchgenError(f"the adapter {adapter} has an invalid config: {error}") from None

    def rank(self, module: str) -> int:
        return _for_module(module, self._options.rank_pattern, self._options.r)

    def scale(self, module: str) -> float:
        options, rank = self._options, self.rank(module)
        alpha = _for_module(module, options.alpha_pattern, options.lora_alpha)
        return alpha / (math.sqrt(rank) if options.use_rslora else rank)

    def targets(self, module: str) -> bool:
        wanted = self._options.target_modules
        if _selects(self._options.exclude_modules or [], module):
            return False
        if isinstance(wanted, str):
            return wanted.lower() == "all-linear" or _selects(wanted, module)
        return module in wanted or (_selects(wanted, module) and self._in_chosen_layer(module))

    def _in_chosen_layer(self, module: str) -> bool:
        layers = _listed(self._options.layers_to_transform)
        stacks = "|".join(_listed(self._options.layers_pattern)) or r"[^.]+"
        found = re.search(rf"(?:^|\.)(?:{stacks})\.(?P<layer>\d+)\.", module)
        return not layers or (found is not None and int(found["layer"]) in layers)


def _for_module(module: str, exceptions: dict[str, T] | None, usual: T) -> T:
    for key, value in (exceptions or {}).items():
        if re.fullmatch(rf"(.*\.)?({key})", module):
            return value
    return usual


def _selects(selection: _Selection, module: str) -> bool:
    if isinstance(selection, str):
        return re.fullmatch(selection, module) is not None
    return any(f".{module}".endswith(f".{end}") for end in selection)


class Factors(NamedTuple):
    """A module's output gains `scale * x @ a^T @ b^T`."""

    a: torch.Tensor  # [rank, inputs]
    b: torch.Tensor  # [outputs, rank]
    scale: float


@dataclass(frozen=True)
class Adapter:
    source: str
    config: LoraConfig
    factors: dict[str, Factors]  # by module
    vision_tensor: str | None = None  # one of those that were skipped, so images cannot use it


def adapter_files(source: str) -> ModelFiles:
    if Path(source).is_file():
        raise BatchgenError(f"{source} is a file: give --lora the folder with {ADAPTER_CONFIG}")
    return ModelFiles(source)


def read_adapter(files: ModelFiles) -> Adapter:
    source = files.name
    config = LoraConfig(read_json(files.require(ADAPTER_CONFIG)), source)
    (path,) = weight_files(files, ADAPTER_WEIGHTS)
    found = {name: read() for name, read in tensor_readers(path).items()}
    stored = by_plain_name(found, source)
    tensors = {name.removeprefix("base_model.model."): x for name, x in stored.items()}
    sides = _by_module(tensors, source)
    if not sides:
        raise BatchgenError(f"the adapter {source} has no tensors for a text model")
    factors = {module: _factors(module, pair, config, source) for module, pair in sides.items()}
    return Adapter(source, config, factors, min(filter(_VISION.search, tensors), default=None))


def refuse_other_template(adapter: ModelFiles, tokenizer: ModelFiles) -> None:
    """An adapter that was trained under another template would run, but answer worse."""
    own = _chat_template(adapter)
    if own and own != _chat_template(tokenizer):
        raise BatchgenError(
            f"the adapter {adapter.name} has its own chat template, which differs from that of "
            f"{tokenizer.name}. To use the adapter's, add --tokenizer {adapter.name}. To use "
            "another, give --chat-template."
        )


def _chat_template(files: ModelFiles) -> object:
    if path := files.glance("chat_template.jinja"):
        return path.read_text("utf-8", errors="replace")
    path = files.glance("tokenizer_config.json")
    return path and read_json(path).get("chat_template")


def _by_module(tensors: dict[str, torch.Tensor], source: str) -> dict[str, dict[str, torch.Tensor]]:
    """Each module's A and B."""
    text = sorted(name for name in tensors if not (_VISION.search(name) or _AUDIO.search(name)))
    if skipped := len(tensors) - len(text):
        log.info("Skipping %s vision or audio tensors of the adapter %s.", skipped, source)
    sides: dict[str, dict[str, torch.Tensor]] = {}
    for name in text:
        for what, pattern in _UNSUPPORTED.items():
            if pattern.search(name):
                raise BatchgenError(
                    f"the adapter {source} changes {what} ({name}), which is not supported. {MERGE}"
                )
        found = _FACTOR.fullmatch(name)
        if found is None:
            raise BatchgenError(
                f"the adapter {source} has {name}, which is no LoRA A or B matrix. {MERGE}"
            )
        sides.setdefault(found["module"], {})[found["side"]] = tensors[name]
    return sides


def _factors(
    module: str, pair: dict[str, torch.Tensor], config: LoraConfig, source: str
) -> Factors:
    if not config.targets(module):
        raise BatchgenError(
            f"the adapter {source} has tensors for {module}, which its config does not target"
        )
    rank = config.rank(module)
    for side, axis in (("A", 0), ("B", 1)):
        name, tensor = f"{module}.lora_{side}.weight", pair.get(side)
        if tensor is None:
            raise absent(f"the adapter {source}", name)
        if tensor.ndim != 2 or tensor.shape[axis] != rank:
            raise BatchgenError(
                f"{name} of the adapter {source} has shape {list(tensor.shape)}, but its config "
                f"gives a rank of {rank}"
            )
        require_floats(f"{name} of the adapter {source}", tensor)
    return Factors(pair["A"], pair["B"], config.scale(module))
