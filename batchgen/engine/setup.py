"""Every decision that can be made, and every refusal, before weights are loaded."""

from dataclasses import dataclass

import torch

from batchgen.attention import selector
from batchgen.attention.contract import Backend, Heads
from batchgen.attention.flash_backend import FlashBackend, flash_problem
from batchgen.attention.mixed_backend import MixedBackend
from batchgen.attention.sdpa_backend import SdpaBackend
from batchgen.config import Options
from batchgen.errors import BatchgenError
from batchgen.models.catalog import read_outline
from batchgen.models.contract import Outline
from batchgen.models.files import ModelFiles
from batchgen.ops.contract import Ops
from batchgen.ops.torch_ops import TorchOps
from batchgen.platforms import platform_for
from batchgen.platforms.base import Platform


@dataclass(frozen=True, kw_only=True)
class Setup:
    options: Options
    files: ModelFiles
    outline: Outline
    context: int
    platform: Platform
    ops: Ops
    choice: selector.Choice
    attention: Backend
    varies: str | None  # why results may depend on the batch, or None if they never do

    def check_precision(self) -> None:
        """Our own kernels ignore PyTorch's global precision. Its matrix products do not."""
        multiplies = (
            isinstance(self.ops, TorchOps) or self.choice.backend == "sdpa" or self.outline.route
        )
        if multiplies and (self.ops.dtype == torch.float32 or self.options.deterministic):
            self.platform.require_true_float32()


def decide(options: Options) -> Setup:
    platform = platform_for(options.device)
    files = ModelFiles(options.model, options.revision)
    outline = read_outline(files, options.max_model_len)
    if (options.max_model_len or 0) > max(outline.context, outline.longest_context):
        raise BatchgenError(
            f"--max-model-len is {options.max_model_len:,}, but {files.name} has a context of "
            f"{outline.context:,} tokens"
        )
    dtype = dtype_for(options.dtype, outline.stored_dtype, platform)
    shapes = outline.head_shapes
    here = situation(platform, dtype, shapes[0], outline.features, options.deterministic)
    if options.attention_backend in ("auto", "flash"):
        for heads in shapes:
            here = with_flash_tried(here, platform, dtype, heads)
    choice = selector.choose(options.attention_backend, here)

    ops = _ops(platform, dtype, invariant=options.deterministic or dtype == torch.float32)
    varies = outline.varies or ops.varies
    if options.deterministic and varies:
        raise BatchgenError(f"--deterministic cannot keep results from the batch: {varies}")
    kind = backend_class(choice.backend, choice.assisted)
    backends = [kind(heads, dtype, platform.device) for heads in shapes]
    steady = selector.is_invariant(choice.backend, here)
    setup = Setup(
        options=options,
        files=files,
        outline=outline,
        context=options.max_model_len or outline.context,
        platform=platform,
        ops=ops,
        choice=choice,
        attention=backends[0] if len(backends) == 1 else MixedBackend(backends),
        varies=varies if steady else f"{choice.backend} attention varies with it on this device",
    )
    setup.check_precision()
    return setup


def dtype_for(name: str, stored: torch.dtype, platform: Platform) -> torch.dtype:
    return platform.natural_dtype(stored) if name == "auto" else getattr(torch, name)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def situation(
    platform: Platform,
    dtype: torch.dtype,
    heads: Heads,
    features: frozenset[str],
    deterministic: bool,
) -> selector.Situation:
    return selector.Situation(
        platform.kind,
        platform.capability,
        dtype_name(dtype),
        heads.size,
        features,
        deterministic,
        platform.triton_problem(),
    )


def with_flash_tried(
    here: selector.Situation, platform: Platform, dtype: torch.dtype, heads: Heads
) -> selector.Situation:
    """Try flash-attn, unless something else rules it out."""
    if selector.obstacle("flash", here):
        return here
    with platform.active():
        return here._replace(
            flash_problem=flash_problem(heads, dtype, platform.device, here.features)
        )


def backend_class(name: str, assisted: bool = False) -> type[Backend]:
    if assisted:  # Triton is imported only where it is used.
        from batchgen.attention.assisted_backend import AssistedFlashBackend

        return AssistedFlashBackend
    if name == "triton":
        from batchgen.attention.triton_backend import TritonBackend

        return TritonBackend
    return FlashBackend if name == "flash" else SdpaBackend


def _ops(platform: Platform, dtype: torch.dtype, invariant: bool) -> Ops:
    if platform.triton_problem():
        return TorchOps(dtype, platform.device, invariant)
    from batchgen.ops.triton_ops import TritonOps

    return TritonOps(dtype, invariant)
