"""Find out, without weights, whether a transformers model can run and what attention it uses.

Its config shows most reasons to refuse it. But configs name head sizes, scales and windows in too
many ways, and a model may ignore a setting, so those come from running it on the meta device.
"""

import copy
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers import AttentionInterface, AttentionMaskInterface

from batchgen.attention.backend import Heads, Rule
from batchgen.models.families.common import Config, yarn_context
from batchgen.models.loader.files import read_json
from batchgen.models.transformers_backend.model import Call, call_plugged, plug
from batchgen.models.transformers_private import call_private
from batchgen.protocol.errors import BatchgenError, brief

_PLAIN_LAYERS = {"full_attention", "sliding_attention"}
_EXTRA_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")
_MEANINGS = {"linear_attention": "state-space or linear-attention", "hybrid": "hybrid state-space"}
_SETTINGS = {
    ("add_cross_attention", True): "it attends to an encoder",
    ("alibi", True): "it adds ALiBi outside transformers' attention interface",
    ("attn_temperature_tuning", True): "it scales a query by its index in the batch",
    ("recurrent_kv_cache_mode", "last_loop"): "its repeated layers overwrite each other's keys",
}

_PROBING = "batchgen_probe"
_TOKENS = 7
_HONOURED = {"scaling", "softcap", "s_aux"}
# These do not change what eager attention computes. It takes the window from the mask.
_HARMLESS = {"dropout", "sliding_window", "position_ids", "use_cache", "is_causal"}


def read_config(path: Path) -> Config:
    stored = read_json(path)
    family = stored.get("model_type")
    if not isinstance(family, str) or family not in transformers.CONFIG_MAPPING:
        if "auto_map" in stored:
            raise BatchgenError(
                "it needs remote model code, and --trust-remote-code covers only tokenizers"
            )
        raise BatchgenError(f"transformers {transformers.__version__} does not know that type")
    config = transformers.CONFIG_MAPPING[family].from_json_file(path)
    if problem := _problem(config):
        raise BatchgenError(problem)
    config.update(dict.fromkeys(_EXTRA_OUTPUTS, False) | {"return_dict": True})
    return config


def model_class(config: Config) -> Any:
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def _problem(config: Config) -> str | None:
    kind, text = type(config), getattr(config, "text_config", None) or config
    if config.is_encoder_decoder or "decoder_layers" in vars(config):
        return "it is an encoder-decoder model, or the decoder of one"
    if kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return "transformers has no causal language model of that type"
    if kind in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        return "it is an encoder (a masked language model), which cannot generate"
    if others := set(getattr(text, "layer_types", None) or ()) - _PLAIN_LAYERS:
        listed = ", ".join(_MEANINGS.get(other, other) for other in sorted(others))
        return f"only full and sliding attention can be run, and it has {listed} layers"
    if any(part.startswith(("text", "vision", "audio")) for part in config.sub_configs):
        return "it is a multimodal model"
    if not hasattr(config, "num_attention_heads"):
        return "it is a recurrent model, or another with no num_attention_heads"
    for (setting, value), consequence in _SETTINGS.items():
        if getattr(config, setting, None) == value:
            return f"with {setting}={value}, {consequence}"
    if not call_private(model_class(config), "can_set_attention"):
        return "its code does not use transformers' attention interface"
    return None


def rotary_settings(config: Config) -> list[dict[str, Any]]:
    """The config's own dictionaries: one, or one for each type of layer."""
    settings = getattr(config, "rope_parameters", None) or {}
    found = [settings, *settings.values()]
    return [each for each in found if isinstance(each, dict) and "rope_type" in each]


def context_of(config: Config, wanted: int | None) -> int:
    """The longest sequence in which a position's rotation does not depend on later ones.

    Dynamic scaling starts only past `max_position_embeddings`. LongRoPE starts sooner, and would
    switch all of a step's requests as soon as one of them was long.
    """
    context = getattr(config, "max_position_embeddings", None)
    if not isinstance(context, int) or context < 1:
        raise BatchgenError("its config gives no max_position_embeddings")
    ropes = rotary_settings(config)
    for rope in ropes:
        if rope["rope_type"] == "yarn" and len(ropes) == 1:
            context = yarn_context(rope, context)
        if rope["rope_type"] == "longrope":
            context = min(context, rope["original_max_position_embeddings"])
            if (wanted or 0) > context:
                raise BatchgenError(
                    f"past {context:,} tokens its longrope positions depend on the longest request "
                    "in the batch. Lower --max-model-len"
                )
    return context


class Probe(NamedTuple):
    skeleton: Any  # the model, with shapes and no numbers
    calls: list[Call]
    hidden_size: int
    output_type: type  # of the model without its head


class _Mask:
    """A placeholder for the attention mask. Not being a tensor, it fails code that edits it."""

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
    except Exception as error:  # Such as a branch on values, which would depend on the batch.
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
        raise BatchgenError("its query heads cannot be grouped evenly over its key and value heads")
    return Heads(q.shape[1], k.shape[1], max(k.shape[3], v.shape[3]))


def _rule(size: int, mask: object, context: int, options: dict[str, Any]) -> Rule:
    given = {name: value for name, value in options.items() if value is not None}
    unknown = {name for name in given.keys() - _HONOURED - _HARMLESS if given[name] is not False}
    if unknown:
        raise BatchgenError(
            f"its attention takes {' and '.join(sorted(unknown))}, which is unsupported"
        )
    if not isinstance(mask, _Mask):
        raise BatchgenError("its attention has no causal mask, or builds a custom one")
    return Rule(
        float(given.get("scaling", size**-0.5)),
        mask.window(context),
        given.get("softcap"),
        sinks=given.get("s_aux"),
    )
