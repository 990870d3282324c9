"""Idefics3's and SmolVLM's tower, a SigLIP over square tiles, on batchgen's encoder layers.

These models are small, and the tower is most of their work. Here a layer is eight kernels, where
transformers' module takes longer to launch than to run. A tile attends only to itself.
"""

import functools

import torch
from torch import nn

from batchgen.models.encoder import EncoderLayer, EncoderStack
from batchgen.models.families.common import Config, activation
from batchgen.models.layers import MLP
from batchgen.models.loader.checkpoint import Checkpoint
from batchgen.ops.interface import Linear, Norm, Ops, Packed

TILE_ENCODERS = ("Idefics3VisionTransformer", "SmolVLMVisionTransformer")  # what it replaces


class TileEncoder(nn.Module):
    def __init__(self, config: Config, ops: Ops, checkpoint: Checkpoint, path: str) -> None:
        super().__init__()
        self._ops, self._checkpoint, self._path, self.nbytes = ops, checkpoint, path, 0
        self._config, self._side = config, config.image_size // config.patch_size  # in patches
        width, patch = config.hidden_size, config.patch_size
        self._embed_patches = self._linear(["embeddings.patch_embedding"], width, 3, patch, patch)
        self._positions = self._kept("embeddings.position_embedding.weight", self._side**2, width)
        layers = [self._layer(f"encoder.layers.{i}.") for i in range(config.num_hidden_layers)]
        self._stack = EncoderStack(
            ops=ops,
            heads=config.num_attention_heads,
            relative_bias=None,
            layers=layers,
            final_norm=self._norm("post_layernorm")._replace(replaces=True),
        )
        device = checkpoint.device
        self._packed = functools.cache(lambda tiles: Packed.of([self._side**2] * tiles, device))
        del self._checkpoint

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        """From [tiles, 3, pixels, pixels] to [tiles, patches, width]."""
        if pixels.is_cpu:  # Larger temporaries would miss the cache, and be mapped anew each time.
            return torch.cat([*map(self._encode, pixels.split(1))])
        return self._encode(pixels)

    def _encode(self, pixels: torch.Tensor) -> torch.Tensor:
        tiles, patch = len(pixels), self._config.patch_size
        patches = pixels.unfold(2, patch, patch).unfold(3, patch, patch).permute(0, 2, 3, 1, 4, 5)
        rows = patches.reshape(tiles * self._side**2, -1).contiguous()
        hidden = self._embed_patches(self._ops.operand(rows, to=self._embed_patches))
        by_tile: torch.Tensor = hidden.unflatten(0, (tiles, -1))
        by_tile += self._positions
        self._stack.run_layers(hidden, self._packed(tiles), angles={})
        return by_tile

    def _layer(self, name: str) -> EncoderLayer:
        width, inner = self._config.hidden_size, self._config.intermediate_size
        return EncoderLayer(
            input_norm=self._norm(name + "layer_norm1"),
            qkv_proj=self._linear([f"{name}self_attn.{x}_proj" for x in "qkv"], width, width),
            rope=None,
            window=None,
            o_proj=self._linear([name + "self_attn.out_proj"], width, width),
            mlp_norm=self._norm(name + "layer_norm2"),
            mlp=MLP(
                gate_up_proj=self._linear([name + "mlp.fc1"], inner, width),
                activation=activation(self._config.hidden_act),
                gated=False,
                down_proj=self._linear([name + "mlp.fc2"], width, inner),
            ),
        )

    def _linear(self, names: list[str], outputs: int, *inputs: int) -> Linear:
        """One layer, with the outputs of all these side by side."""
        take = self._checkpoint.take
        weight = torch.cat([take(f"{self._path}{name}.weight", outputs, *inputs) for name in names])
        bias = torch.cat([self._kept(name + ".bias", outputs) for name in names])
        linear = self._ops.linear(weight.flatten(1), bias)
        self.nbytes += linear.nbytes
        return linear

    def _norm(self, name: str) -> Norm:
        width = self._config.hidden_size
        weight, bias = self._kept(name + ".weight", width), self._kept(name + ".bias", width)
        return Norm(weight, bias, self._config.layer_norm_eps, centres=True)

    def _kept(self, name: str, *shape: int) -> torch.Tensor:
        tensor = self._checkpoint.take(self._path + name, *shape).to(self._ops.dtype)
        self.nbytes += tensor.nbytes
        return tensor
