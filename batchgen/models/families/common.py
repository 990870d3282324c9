"""Settings that many families' configs have in common."""

import logging
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from batchgen.attention.backend import Heads
from batchgen.models.spec import Rope
from batchgen.ops.interface import ExpertGroups, Routing
from batchgen.ops.recurrent import RecurrentShape
from batchgen.platforms.base import DTYPES
from batchgen.protocol.errors import BatchgenError

log = logging.getLogger("batchgen")

Config = Any  # A transformers config, whose attributes differ by family.
Description = dict[str, Any]  # Fields of `Spec`.

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "relu2": "relu2",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_ROPES = ("default", "linear", "llama3", "yarn", "longrope", "proportional")


class Unsupported(BatchgenError):
    """A valid setting that batchgen's decoder lacks. The model falls back to transformers' code."""


def activation(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise Unsupported(f"the activation {name} is not one of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def refuse(config: Config, *settings: str) -> None:
    for setting in settings:
        if getattr(config, setting, None):
            raise Unsupported(f"{setting} is not supported")


def heads(config: Config) -> Heads:
    return Heads(config.num_attention_heads, config.num_key_value_heads, config.head_dim)


def attention_biases(config: Config) -> frozenset[str]:
    return frozenset({"qkv", "o_proj"} if config.attention_bias else ())


def windows(config: Config) -> list[int | None]:
    """Each layer's sliding window, or None for full attention."""
    by_type = {"full_attention": None, "sliding_attention": config.sliding_window}
    if unknown := set(config.layer_types) - by_type.keys():
        raise Unsupported(f"layers of type {min(unknown)} are not supported")
    return [by_type[kind] for kind in config.layer_types]


def routing(experts: int, chosen: int, renormalise: bool = True) -> Routing:
    if not 0 < chosen <= experts:
        raise BatchgenError(
            "num_experts_per_tok (or top_k_experts) is not between 1 and the number of experts"
        )
    return Routing(experts, chosen, renormalise)


def in_groups(routing: Routing, config: Config, ranked_by: int = 2) -> Routing:
    """`routing`, among only the best `topk_group` of `n_group` groups of experts."""
    groups, kept = config.n_group, config.topk_group
    if groups == kept:
        return routing
    if not (groups and kept and 0 < kept < groups) or routing.experts % groups:
        raise BatchgenError("n_group must divide the number of experts, and be at least topk_group")
    size = routing.experts // groups
    if size < ranked_by or kept * size < routing.chosen:
        raise BatchgenError(f"n_group leaves {size} experts in a group, which is too few")
    return routing._replace(groups=ExpertGroups(groups, kept, ranked_by))


def require(config: Config, setting: str, *values: object) -> None:
    """Raise `Unsupported` unless the setting is absent or one of `values`."""
    if (found := getattr(config, setting, values[0])) not in values:
        raise Unsupported(f"a {setting} of {found} is not supported")


def recurrent(shape: RecurrentShape) -> RecurrentShape:
    if shape.value_heads % shape.key_heads:
        raise BatchgenError("a recurrent layer's key heads or groups do not divide its value heads")
    return shape


def rope(config: Config, size: int, layer_type: str | None = None, partial: bool = False) -> Rope:
    """The rotary embedding. `partial` says whether the family can rotate part of each head."""
    settings = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind, share = settings["rope_type"], settings.get("partial_rotary_factor", 1)
    if kind not in _ROPES:
        raise Unsupported(f"rope_type {kind} is not one of {', '.join(_ROPES)}")
    if share != 1 and not partial and kind != "proportional":
        raise Unsupported("partial_rotary_factor is not supported")

    def frequencies() -> tuple[torch.Tensor, float]:
        if kind == "default":
            rotary_dim = int(size * share)
            exponents = torch.arange(0, rotary_dim, 2, dtype=torch.float32) / rotary_dim
            return 1.0 / settings["rope_theta"] ** exponents, 1.0
        length = config.max_model_len if kind == "longrope" else None
        made, amplitude = ROPE_INIT_FUNCTIONS[kind](config, seq_len=length, layer_type=layer_type)
        return made.float(), amplitude

    with torch.device("cpu"):
        usual, amplitude = frequencies()
        with _RoundedPowers():
            return Rope(usual, frequencies()[0], amplitude)


class _RoundedPowers(TorchFunctionMode):
    """Takes `number ** tensor` in float64, so that every processor rounds it to one float32."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.Tensor.__rpow__:
            exponents, base = args
            return (exponents.new_tensor(base).double() ** exponents.double()).to(exponents.dtype)
        return function(*args, **kwargs or {})


def yarn_context(settings: dict[str, Any], stated: int) -> int:
    """Users add YaRN to lengthen the context, and often leave the `stated` one as it was."""
    original = settings.get("original_max_position_embeddings", stated)
    return max(stated, int(original * (settings.get("factor") or 0)))


def stored_dtype(named: torch.dtype | None) -> torch.dtype:
    return named if named is not None and named in DTYPES else torch.float32


def contexts(config: Config) -> Description:
    """The context, and how far `--max-model-len` may go, given the rotary scaling."""
    settings, context = config.rope_parameters, config.max_position_embeddings
    kind, longest = settings["rope_type"], context
    if kind == "yarn":
        context = yarn_context(settings, context)
    elif kind == "linear":  # Such configs may state the context before scaling or after it.
        longest = int(context * settings["factor"])
    elif kind == "longrope":  # Cached keys cannot change their scaling when a sequence grows long.
        context = settings.get("original_max_position_embeddings", context)
        if (config.max_model_len or 0) > context:
            # Every request then gets the long scaling, which is right only for a long prompt.
            return dict(context=context, longest_context=longest, min_prompt_tokens=context + 1)
        if config.max_model_len is None and longest > context:
            log.info("Context: %s tokens. Longer prompts need --max-model-len.", f"{context:,}")
    return dict(context=context, longest_context=longest)
