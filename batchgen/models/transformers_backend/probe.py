"""Learn how a model attends by running it on the meta device, which needs no weights.

Configs name head sizes, scales and windows in too many ways, and a model may ignore a setting.
"""

import copy
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from batchgen.attention.backend import Heads, Rule
from batchgen.data.errors import BatchgenError, brief
from batchgen.models.families.common import Config
from batchgen.models.transformers_backend.config import model_class, rotary_settings
from batchgen.models.transformers_backend.hooks import call_plugged, plug
from batchgen.text.transformers_private import call_private

_PROBING = "batchgen_probe"
_TOKENS = 7
_HONOURED = {"scaling", "softcap", "s_aux"}
# These do not change what eager attention computes. It takes the window from the mask.
_HARMLESS = {"dropout", "sliding_window", "position_ids", "use_cache", "is_causal"}


class Call(NamedTuple):
    """One call of attention in a forward pass. Each gets a cache."""

    heads: Heads
    rule: Rule


class Probe(NamedTuple):
    skeleton: Any  # the model, with shapes and no numbers
    calls: list[Call]
    hidden_size: int
    output_type: type  # of the model without its head


class _Mask:
    """What the model gets for a mask. It is no tensor, so code that would change it fails."""

    def __init__(
        self, mask_function: Callable[..., torch.Tensor], local_size: int | None = None, **_: Any
    ) -> None:
        self._allows, self._size = mask_function, local_size

    def __getattr__(self, name: str) -> Any:
        raise BatchgenError("it makes changes of its own to the attention mask")

    def window(self, context: int) -> int | None:
        """Check that the mask is causal within a window, in the rows where it might not be."""
        size, keys = self._size or context, torch.arange(context, device="cpu")
        queries = keys[[min(row, context - 1) for row in (0, 1, size - 1, size, context)], None]
        first = keys[0]  # sequence, and head
        expected = (keys <= queries) & (keys > queries - size)
        if not (self._allows(first, first, queries, keys) == expected).all():
            raise BatchgenError("its attention mask is neither causal nor a sliding window")
        return size if size < context else None


AttentionInterface.register(_PROBING, call_plugged)
AttentionMaskInterface.register(_PROBING, _Mask)


def probe(config: Config, context: int) -> Probe:
    model, calls = _skeleton(config), []
    if model.base_model is model:
        raise BatchgenError("its head cannot be run apart from its layers")
    if "position_ids" not in inspect.signature(model.base_model.forward).parameters:
        raise BatchgenError("it takes no position_ids, so requests cannot share a step")
    if any(isinstance(module, torch.nn.Conv1d) for module in model.modules()):
        raise BatchgenError("it has state-space or convolution layers, which mix tokens")

    def attend(
        q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: object, **options: Any
    ) -> torch.Tensor:
        calls.append(Call(_heads(q, k, v), _rule(q.shape[3], mask, context, options)))
        return q.new_empty(1, _TOKENS, q.shape[1], v.shape[3])

    plug(model.base_model, attend)
    ids = torch.zeros(1, _TOKENS, dtype=torch.int64, device="meta")
    try:
        # With a cache, transformers does not read the positions to look for packed sequences.
        output = model.base_model(input_ids=ids, position_ids=ids, use_cache=True)
    except BatchgenError:
        raise
    except Exception as error:  # Such as a branch on values, which other requests would sway.
        raise BatchgenError(f"its code cannot be traced without weights: {brief(error)}") from None
    if not calls:
        raise BatchgenError("its code does not use transformers' attention interface")
    return Probe(model, calls, output.last_hidden_state.shape[2], type(output))


def _skeleton(config: Config) -> Any:
    config = copy.deepcopy(config)
    for rope in rotary_settings(config):
        if rope["rope_type"] in ("dynamic", "longrope"):  # They branch on the positions' values.
            rope["rope_type"] = "default"
    with torch.device("meta"):
        model = call_private(
            model_class(config),
            "from_config",
            config,
            dtype=torch.float32,
            attn_implementation=_PROBING,
        )
    if call_private(model, "can_set_experts"):
        model.set_experts_implementation("batched_mm")  # The others count each expert's tokens.
    return model.eval()


def _heads(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Heads:
    """Where keys and values differ in size, the smaller are padded with zeros."""
    if any(x.shape[::2] != (1, _TOKENS) for x in (q, k, v)):
        raise BatchgenError("its attention does not have one query and one key for each token")
    if k.shape[1] != v.shape[1] or q.shape[1] % k.shape[1]:
        raise BatchgenError("its query heads do not fall into groups with one key and value head")
    return Heads(q.shape[1], k.shape[1], max(k.shape[3], v.shape[3]))


def _rule(size: int, mask: object, context: int, options: dict[str, Any]) -> Rule:
    given = {name: value for name, value in options.items() if value is not None}
    unknown = {name for name in given.keys() - _HONOURED - _HARMLESS if given[name] is not False}
    if unknown:
        raise BatchgenError(f"its attention takes {' and '.join(sorted(unknown))}")
    if not isinstance(mask, _Mask):
        raise BatchgenError("its attention has no causal mask, or one of its own making")
    return Rule(
        float(given.get("scaling", size**-0.5)),
        mask.window(context),
        given.get("softcap"),
        sinks=given.get("s_aux"),
    )
