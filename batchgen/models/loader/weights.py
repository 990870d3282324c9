"""Make linear layers, norms and tables from a checkpoint's tensors, and count their bytes."""

from collections.abc import Sequence

import torch

from batchgen.models.layers import MLP
from batchgen.models.loader.checkpoint import Checkpoint
from batchgen.models.lora.layers import LoraManager, PackedModules
from batchgen.models.quantization.config import Quantization
from batchgen.models.quantization.matrices import Matrices
from batchgen.models.quantization.side_by_side import fused_linear
from batchgen.models.spec import Spec
from batchgen.ops.interface import Linear, Norm, Ops


class Weights:
    """A checkpoint's tensors, as the layers, norms and tables that a decoder is made of."""

    def __init__(
        self,
        spec: Spec,
        checkpoint: Checkpoint,
        ops: Ops,
        lora: LoraManager | None,
        quantization: Quantization | None,
    ) -> None:
        self.spec, self.checkpoint, self.ops, self.lora = spec, checkpoint, ops, lora
        self.nbytes = 0  # device memory taken by all that was loaded so far
        self.matrices = Matrices(checkpoint, quantization, spec.names)
        self.movable: list[torch.Tensor] = []  # the current layer's tensors that can be offloaded

    def stored(self, names: Sequence[str]) -> str:
        """The first of `names` that the checkpoint has, or else the first of all."""
        return next((name for name in names if self.checkpoint.has(name + ".weight")), names[0])

    def linear(self, parts: PackedModules, biased: bool = False, tunable: bool = True) -> Linear:
        sizes, bias = dict(zip(parts.names, parts.outputs, strict=True)), None
        if biased:
            biases = {name: self.vector(name + ".bias", size) for name, size in sizes.items()}
            bias = torch.cat([biases[name] for name in parts.names])
        own = {name: self.matrices.take(name, size, parts.inputs) for name, size in sizes.items()}
        layer = fused_linear(self.ops, [own[name] for name in parts.names], bias, parts.order)
        self.movable += layer.tensors()
        if self.lora and tunable:
            layer = self.lora.wrap(layer, parts, self.spec.names.bases)
        self.nbytes += layer.nbytes
        return layer

    def mlp(self, inputs: Sequence[str], output: str, intermediate_size: int) -> MLP:
        """`inputs` names one module, or a gate and what it gates."""
        spec, biased = self.spec, "mlp" in self.spec.biases
        sizes = [intermediate_size * (1 + spec.gated) // len(inputs)] * len(inputs)
        gate_up = PackedModules(inputs, sizes, spec.hidden_size)
        down = PackedModules([output], [spec.hidden_size], intermediate_size)
        return MLP(
            gate_up_proj=self.linear(gate_up, biased),
            activation=spec.activation,
            gated=spec.gated,
            down_proj=self.linear(down, biased),
        )

    def norm(self, name: str, size: int, replaces: bool = False) -> Norm:
        spec, weight, bias = self.spec, None, None
        if spec.norm_weights:
            weight = self.vector(name + ".weight", size)
            bias = self.vector(name + ".bias", size) if "norm" in spec.biases else None
            if spec.norm_offset:
                weight = weight.float() + spec.norm_offset
        return Norm(weight, bias, spec.norm_eps, spec.layer_norm, replaces)

    def table(self, name: str, rows: int, width: int) -> torch.Tensor:
        """An embedding. A float32 run widens each row as it is looked up, and loses nothing."""
        table = self.checkpoint.take(name + ".weight", rows, width)
        if self.ops.dtype != torch.float32:
            table = table.to(self.ops.dtype)
        self.nbytes += table.nbytes
        return table

    def exact_vector(self, name: str, *shape: int) -> torch.Tensor:
        """In float32, whatever the run's type."""
        vector = self.checkpoint.take(name, *shape).float()
        self.nbytes += vector.nbytes
        return vector

    def vector(self, name: str, *shape: int) -> torch.Tensor:
        vector = self.checkpoint.take(name, *shape).to(self.ops.dtype)
        self.nbytes += vector.nbytes
        return vector
