"""Have transformers build the model from tensors that we read, and account for all of them."""

import functools
from typing import Any

import torch

from batchgen.data.errors import BatchgenError
from batchgen.models.borrowed.config import model_class
from batchgen.models.borrowed.library import PLUGGED
from batchgen.models.checkpoint import RandomCheckpoint, weight_files
from batchgen.models.contract import Loading
from batchgen.models.families.settings import Config
from batchgen.models.files import ModelFiles
from batchgen.models.tensor_faults import absent, left_over, misshapen, reading, require_floats
from batchgen.text.transformers_private import call_private, private

# Masks that old versions of transformers saved.
_DERIVED = (".attn.bias", ".attn.masked_bias", ".attn.causal_mask")


def load_weights(
    files: ModelFiles, config: Config, skeleton: Any, stored: torch.dtype, loading: Loading
) -> Any:
    """transformers renames and fuses the tensors. Without `accelerate`, it does so on the CPU."""
    # Its loading threads are outside inference mode, and the two kinds of tensor do not mix.
    with torch.inference_mode(False), torch.no_grad(), torch.device("cpu"):
        tensors = _made_up(skeleton, stored) if loading.dummy else _read(files)
        # Left to choose, transformers may copy an expert's weights for each token.
        experts = "grouped_mm" if call_private(skeleton, "can_set_experts") else "eager"
        try:
            model, report = model_class(config).from_pretrained(
                None,
                config=config,
                state_dict=tensors,
                dtype=loading.ops.dtype,
                attn_implementation=PLUGGED,
                experts_implementation=experts,
                use_kernels=False,  # They would be fetched from the hub.
                ignore_mismatched_sizes=True,  # They are reported below, by name.
                output_loading_info=True,
            )
        except RuntimeError as error:
            if "CONVERSION" not in str(error):  # That message points to a log that we silence.
                raise
            raise BatchgenError(
                "among tensors that must be fused, such as its experts', one is absent or misshapen"
            ) from None
        _account_for(report)
        return model.to(loading.device)


def _read(files: ModelFiles) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    load_state_dict = private("load_state_dict")
    for path in weight_files(files):
        tensors |= reading(path, functools.partial(load_state_dict, path, weights_only=True))
    for name, tensor in tensors.items():
        if name.endswith(".weight"):
            require_floats(name, tensor)
    return tensors


def _made_up(skeleton: Any, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """Saved buffers are scales and offsets. Some models would leave them uninitialised."""
    take, saved = RandomCheckpoint(dtype, torch.device("cpu")).take, skeleton.state_dict()
    buffers = {
        n: torch.ones_like(b, device="cpu") for n, b in skeleton.named_buffers() if n in saved
    }
    return buffers | {name: take(name, *p.shape) for name, p in skeleton.named_parameters()}


def _account_for(report: dict[str, Any]) -> None:
    if missing := report["missing_keys"]:
        raise absent("its checkpoint", min(missing))
    if extra := [name for name in report["unexpected_keys"] if not name.endswith(_DERIVED)]:
        raise left_over("its checkpoint", extra)
    if misfits := report["mismatched_keys"]:
        raise misshapen(*min(misfits))
