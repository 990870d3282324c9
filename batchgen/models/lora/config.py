"""What a PEFT adapter's config asks for: which modules, at what rank and scale."""

import math
import re
from collections.abc import Callable
from typing import Any

from batchgen.data.errors import BatchgenError, shown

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
    # The others, such as PiSSA, take their start out of the base weights.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal", "mica", "nora"),
}
MERGE = "Merge it into the model with peft's merge_and_unload, and run that."


class LoraConfig:
    """Modules are named in full, as the model that was trained named them."""

    def __init__(self, values: dict[str, Any], adapter: str) -> None:
        if not values.get("peft_type"):
            raise BatchgenError(f"the config of the adapter {adapter} has no peft_type")
        # An option that is unknown here is off if it is null, false or empty, as all of peft's are.
        refused = [
            f"{name} to {shown(value)}"
            for name, value in values.items()
            if value and name not in (*_HONOURED, *_HARMLESS) and value not in _ONLY.get(name, ())
        ]
        if refused:
            raise BatchgenError(
                f"the adapter {adapter} sets {' and '.join(refused)}, which is not supported. "
                + MERGE
            )
        self._values: dict[str, Any] = {"r": 8, "lora_alpha": 8} | values
        for name, is_valid in _HONOURED.items():
            if not is_valid(self._values.get(name)):
                found = shown(self._values.get(name))
                raise BatchgenError(f"the adapter {adapter} has an invalid {name}: {found}")

    def rank(self, module: str) -> int:
        return int(self._for_module(module, "rank_pattern", "r"))

    def scale(self, module: str) -> float:
        alpha, rank = self._for_module(module, "alpha_pattern", "lora_alpha"), self.rank(module)
        return alpha / (math.sqrt(rank) if self._values.get("use_rslora") else rank)

    def targets(self, module: str) -> bool:
        wanted = self._values["target_modules"]
        if _selects(self._values.get("exclude_modules") or [], module):
            return False
        if isinstance(wanted, str):
            return wanted.lower() == "all-linear" or _selects(wanted, module)
        return module in wanted or (_selects(wanted, module) and self._in_chosen_layer(module))

    def _in_chosen_layer(self, module: str) -> bool:
        layers = _listed(self._values.get("layers_to_transform"))
        stacks = "|".join(_listed(self._values.get("layers_pattern") or r"[^.]+"))
        found = re.search(rf"(?:^|\.)(?:{stacks})\.(?P<layer>\d+)\.", module)
        return not layers or (found is not None and int(found["layer"]) in layers)

    def _for_module(self, module: str, exceptions: str, usual: str) -> float:
        for pattern, value in (self._values.get(exceptions) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return float(value)
        return float(self._values[usual])


def _selects(selection: str | list[str], module: str) -> bool:
    """A string is a pattern for the whole name, and a list holds the ends of names."""
    if isinstance(selection, str):
        return re.fullmatch(selection, module) is not None
    return any(f".{module}".endswith(f".{end}") for end in selection)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _is_rank(value: Any) -> bool:
    return type(value) is int and value > 0


def _is_alpha(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _is_pattern(value: Any) -> bool:
    try:
        re.compile(value)
    except (re.error, TypeError):
        return False
    return True


def _is_selection(value: Any) -> bool:
    is_names = isinstance(value, list) and all(isinstance(name, str) for name in value)
    return is_names or _is_pattern(value)


def _is_table(value: Any, is_entry: Callable[[Any], bool]) -> bool:
    return isinstance(value, dict) and all(_is_pattern(k) and is_entry(v) for k, v in value.items())


# The options that decide the arithmetic, each with a test of its value.
_HONOURED: dict[str, Callable[[Any], bool]] = {
    "r": _is_rank,
    "lora_alpha": _is_alpha,
    "use_rslora": lambda value: isinstance(value, bool | None),
    "rank_pattern": lambda value: _is_table(value or {}, _is_rank),
    "alpha_pattern": lambda value: _is_table(value or {}, _is_alpha),
    "target_modules": _is_selection,
    "exclude_modules": lambda value: _is_selection(value or []),
    "layers_to_transform": lambda value: all(type(layer) is int for layer in _listed(value)),
    "layers_pattern": lambda value: all(map(_is_pattern, _listed(value))),
}
