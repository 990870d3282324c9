"""Checkpoints that put a vision tower before a language model that we run: the text half.

The tower is in `models/vision/`, and loads only if an image comes.

Each of `WRAPPERS` hands text to its language model unchanged. Qwen's rotary embedding has an axis
each for time, height and width, and on text all three hold the position, so it is the plain one.
"""

from collections.abc import Callable

from batchgen.models.families import deepseek, llama
from batchgen.models.families.common import Config, Description, Unsupported

WRAPPERS = (
    "idefics3",
    "smolvlm",
    "llava",
    "mistral3",
    "qwen2_vl",
    "qwen2_5_vl",
    "qwen3_vl",
    "qwen3_vl_moe",
)

_LANGUAGE_MODELS: dict[str, Callable[[Config], Description]] = {
    "llama": llama.llama,
    "mistral": llama.mistral,
    "ministral3": llama.ministral3,
    "mistral4": deepseek.mistral4,
    "qwen2": llama.qwen2,
    "qwen2_vl_text": llama.qwen2,
    "qwen2_5_vl_text": llama.qwen2,
    "qwen3_vl_text": lambda config: llama.qwen3(config, [None] * config.num_hidden_layers),
    "qwen3_vl_moe_text": llama.qwen3_moe,
}
_BASES = (
    "language_model.model.",
    "model.language_model.",
    "model.text_model.",
    "language_model.",
    "model.",
)
_TOWERS = ("vision_tower.", "vision_model.", "visual.", "multi_modal_projector.", "connector.")


def language_model(config: Config) -> Description:
    if config.model_type not in _LANGUAGE_MODELS:
        raise Unsupported(f"a language model of type {config.model_type} is not supported")
    described = _LANGUAGE_MODELS[config.model_type](config)
    transposed = config.model_type == "qwen3_vl_moe_text"
    names = described["names"]._replace(bases=_BASES, unused=_TOWERS, experts_transposed=transposed)
    return described | dict(names=names)
