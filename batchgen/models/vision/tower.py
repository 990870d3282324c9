"""Load and run a vision tower with its projector.

The modules are transformers', with batchgen's linear layers and activations in place of PyTorch's.
So float32 is exact on tensor cores, and no bit depends on the number of threads. One image runs at
a time, so none depends on its neighbours either. Idefics3's tower is replaced whole: see
`tile_encoder.py`.
"""

from typing import Any

import torch
import transformers
from torch import nn
from torch.nn.attention import sdpa_kernel

from batchgen.models.loader.checkpoint import Checkpoint, RandomCheckpoint, StoredCheckpoint
from batchgen.models.vision.families import Grid, VisionFamily
from batchgen.models.vision.image_attention import SDPA_KERNELS
from batchgen.models.vision.tile_encoder import TILE_ENCODERS, TileEncoder
from batchgen.ops.interface import Ops

_ACTIVATIONS = {  # by the name of the module's class
    "GELU": "gelu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "SiLU": "silu",
    "SiLUActivation": "silu",
}
_QUICK_GELU = 1.702  # It is x * sigmoid(1.702 x).
_MIN_FEATURE_CACHE_BYTES = 2**27


class _TowerLinear(nn.Module):
    def __init__(self, ops: Ops, weight: torch.Tensor, bias: torch.Tensor | None = None) -> None:
        super().__init__()
        self._ops, self.layer = ops, ops.linear(weight.flatten(1), bias)
        self.weight = weight.new_empty(0, dtype=ops.dtype)  # transformers reads its type.

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        return self.layer(self._ops.operand(rows, to=self.layer)).reshape(*x.shape[:-1], -1)


class _PatchEmbedding(_TowerLinear):
    """A convolution whose stride is its kernel. cuDNN's would round float32 to TF32."""

    def __init__(self, ops: Ops, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__(ops, weight, bias)
        self._kernel = weight.shape[2:]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for axis, size in enumerate(self._kernel, 2):
            x = x.unfold(axis, size, size)
        place = 1 + len(self._kernel)  # of the channels, once they are behind the patches' axes
        return super().forward(x.movedim(1, place).flatten(place)).movedim(-1, 1)


class _TowerActivation(nn.Module):
    def __init__(self, ops: Ops, function: str, slope: float = 1) -> None:
        super().__init__()
        self._ops, self._function, self._slope = ops, function, slope

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        rows = rows if self._slope == 1 else rows * self._slope
        made: torch.Tensor = self._ops.activate(rows, self._function, False, to=None).view_as(x)
        return made if self._slope == 1 else made / self._slope


class Tower:
    """
    Attributes:
        nbytes: of its weights.
        cache_bytes: for features that wait to be used again. It holds at least the largest image's.
        working_bytes: a bound on the temporaries of the largest image that fits in the context.
    """

    def __init__(
        self, family: VisionFamily, ops: Ops, device: torch.device, dummy: bool, context: int
    ) -> None:
        self.family, self._ops, self.nbytes = family, ops, 0
        self._model = _empty_model(family)
        checkpoint: Checkpoint = (
            RandomCheckpoint(torch.bfloat16, device)
            if dummy
            else StoredCheckpoint(family.files, ["model."], [], device)
        )
        self._stored = set() if dummy else set(self._model.state_dict())
        widest = max(m.out_features for m in self._model.modules() if isinstance(m, nn.Linear))
        self._load(self._model, "", checkpoint)
        self._model.to(device).eval()  # the buffers
        self._values = _normalised_bytes(family.processor).to(device, ops.dtype)

        tokens, text = min(family.max_tokens, context), family.config.text_config
        self.token_bytes: int = family.levels * text.hidden_size * ops.dtype.itemsize
        self.cache_bytes = max(_MIN_FEATURE_CACHE_BYTES, tokens * self.token_bytes)
        self.working_bytes = _working_bytes(family, tokens, widest, ops.dtype)

    def __call__(self, pixels: torch.Tensor, grid: Grid) -> torch.Tensor:
        """[levels, tokens, hidden size], from the bytes that `VisionFamily.cut` made."""
        channels = [self._values[channel][pixels[:, channel].int()] for channel in range(3)]
        with sdpa_kernel(SDPA_KERNELS):
            levels = self.family.encode(self._model, torch.stack(channels, 1), grid)
        return torch.stack([level.flatten(0, -2) for level in levels]).to(self._ops.dtype)

    def empty_features(self, tokens: int) -> torch.Tensor:
        width = self.family.config.text_config.hidden_size
        return self._values.new_empty((self.family.levels, tokens, width))

    def _load(self, module: nn.Module, path: str, checkpoint: Checkpoint) -> nn.Module:
        """Returns the module with its weights, or what replaces it."""
        ops, kind = self._ops, type(module).__name__
        if kind in TILE_ENCODERS:
            encoder = TileEncoder(self.family.config.vision_config, ops, checkpoint, path)
            self.nbytes += encoder.nbytes
            return encoder
        own = {
            name: checkpoint.take(_stored_name(path + name, checkpoint), *empty.shape)
            for name, empty in module.named_parameters(recurse=False)
        }
        if isinstance(module, nn.Linear | nn.Conv2d | nn.Conv3d):
            bias = own["bias"].to(ops.dtype) if "bias" in own else None
            make = _TowerLinear if isinstance(module, nn.Linear) else _PatchEmbedding
            linear = make(ops, own["weight"], bias)
            self.nbytes += linear.layer.nbytes
            return linear
        if kind in _ACTIVATIONS:
            return _TowerActivation(ops, _ACTIVATIONS[kind])
        if kind == "QuickGELUActivation":
            return _TowerActivation(ops, "silu", _QUICK_GELU)
        if (weight := own.pop("mm_input_projection_weight", None)) is not None:  # Gemma 3's
            del module.mm_input_projection_weight
            linear = module.mm_input_projection_weight = _TowerLinear(ops, weight.T.contiguous())
            self.nbytes += linear.layer.nbytes
        for name, empty in module.named_buffers(recurse=False):
            if path + name in self._stored:  # Gemma 4's limits and statistics
                setattr(module, name, checkpoint.take(path + name, *empty.shape).to(ops.dtype))
        for name, tensor in own.items():
            setattr(module, name, nn.Parameter(tensor.to(ops.dtype), requires_grad=False))
            self.nbytes += tensor.numel() * ops.dtype.itemsize
        for name, child in list(module.named_children()):
            setattr(module, name, self._load(child, f"{path}{name}.", checkpoint))
        return module


def _empty_model(family: VisionFamily) -> Any:
    """The model with only its tower and projector. Only its buffers have values."""
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(family.config, dtype=torch.float32)
    for name, _ in list(model.named_children()):
        if name in ("text_model", "language_model", "audio_tower", "embed_audio"):
            delattr(model, name)
    for tower in model.modules():
        if getattr(tower, "use_head", False):  # SigLIP's pooling, whose output is never read
            tower.use_head, tower.head = False, None
    with torch.device("cpu"):
        model.to_empty(device="cpu")
        for parameter in model.parameters():
            parameter._is_hf_initialized = True
        model.initialize_weights()
    return model


def _stored_name(name: str, checkpoint: Checkpoint) -> str:
    """CLIP's and SigLIP's published weights lie one level deeper than transformers' modules."""
    deeper = name.replace("vision_tower.", "vision_tower.vision_model.")
    return deeper if checkpoint.has(deeper) else name


def _normalised_bytes(processor: Any) -> torch.Tensor:
    """[3, 256]: what the processor would make of each byte, in each channel."""
    values = torch.arange(256, dtype=torch.uint8, device="cpu").repeat(3, 1, 1).numpy()
    if processor.do_rescale:
        values = processor.rescale(values, processor.rescale_factor)
    if processor.do_normalize:
        values = processor.normalize(values, processor.image_mean, processor.image_std)
    return torch.from_numpy(values.reshape(3, 256).copy())


def _working_bytes(family: VisionFamily, tokens: int, widest: int, dtype: torch.dtype) -> int:
    """Each patch has its pixels, a few copies of an MLP's activations, and some in float32."""
    tower, patches = family.config.vision_config, tokens * family.patches_per_token
    width = getattr(tower, "embed_dim", tower.hidden_size)
    inner = getattr(tower, "intermediate_size", widest)
    pixels = 3 * tower.patch_size**2 * getattr(tower, "temporal_patch_size", 1)
    each = dtype.itemsize * (4 * inner + 3 * pixels) + 4 * 12 * width
    if family.config.model_type == "mistral3":  # Its attention has a mask over pairs of patches.
        each += 2 * dtype.itemsize * patches
    if family.config.model_type in ("mistral3", "llava"):  # They may keep every layer's output.
        each += dtype.itemsize * width * tower.num_hidden_layers
    return int(patches * each)
