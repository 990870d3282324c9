"""Whether a `quantization_config` declares FP8 activations that batchgen's kernels can give it.

The kernels choose the activations' scales as they run: one for each 128 of a token's inputs if the
weights have blocks, and otherwise one for each token. No scheme that is accepted has finer ones.
"""

from collections.abc import Collection
from typing import Any

GROUP_SIZE = 128


def declares_fp8_activations(
    method: str, settings: dict[str, Any], group_sizes: Collection[int | None]
) -> bool:
    """It must do so for every FP8 layer, since a layer's tensors do not show which it is for.

    `group_sizes` are those of its FP8 weights.
    """
    if not group_sizes or set(group_sizes) - {None, GROUP_SIZE}:
        return False
    if method == "compressed-tensors":
        groups = settings["config_groups"].values()
        return all(_fits(group) for group in groups if _is_fp8(group.get("weights")))
    if method == "modelopt":
        settings = settings | settings.get("quantization", {})
        layers = [settings, *(settings.get("quantized_layers") or {}).values()]
        return all(str(layer.get("quant_algo")).upper() != "FP8_PB_WO" for layer in layers)
    return settings.get("activation_scheme") in ("dynamic", "static")


def _is_fp8(numbers: dict[str, Any] | None) -> bool:
    return numbers is not None and (numbers.get("type"), numbers.get("num_bits", 8)) == ("float", 8)


def _fits(group: dict[str, Any]) -> bool:
    """For one of compressed-tensors' groups of layers."""
    inputs = group.get("input_activations")
    if not inputs or not _is_fp8(inputs) or not inputs.get("symmetric", True):
        return False
    if size := inputs.get("group_size"):
        return bool(size % GROUP_SIZE == 0 and group["weights"].get("strategy") == "block")
    return (inputs.get("strategy") or "tensor") in ("tensor", "token")
