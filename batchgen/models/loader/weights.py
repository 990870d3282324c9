"""Make linear layers, norms and tables from a checkpoint's tensors, and count their bytes."""

from collections.abc import Sequence

import torch

from batchgen.models.layers import MLP
from batchgen.models.loader.checkpoint import Checkpoint
from batchgen.models.lora.layers import LoraManager, PackedModules
from batchgen.models.spec import Spec
from batchgen.ops.interface import Linear, Norm, Ops


class Weights:
    """A checkpoint's tensors, as the layers, norms and tables that a decoder is made of."""

    def __init__(
        self, spec: Spec, checkpoint: Checkpoint, ops: Ops, lora: LoraManager | None
    ) -> None:
        self.spec, self.checkpoint, self.ops, self._lora = spec, checkpoint, ops, lora
        self.nbytes = 0  # what all that it has made holds on the device

    def stored(self, names: Sequence[str], suffix: str = ".weight") -> str:
        """Whichever of `names` the checkpoint has, or else the first."""
        return next((name for name in names if self.checkpoint.has(name + suffix)), names[0])

    def linear(self, parts: PackedModules, biased: bool = False, tunable: bool = True) -> Linear:
        take, sizes = self.checkpoint.take, dict(zip(parts.names, parts.outputs, strict=True))

        def joined(tensors: dict[str, torch.Tensor]) -> torch.Tensor:
            whole = torch.cat([tensors[name] for name in parts.names]).contiguous()
            return whole if parts.order is None else whole[parts.order.to(whole.device)]

        def weight(name: str) -> torch.Tensor:
            if self.spec.names.transposed:
                return take(name + ".weight", parts.inputs, sizes[name]).T
            return take(name + ".weight", sizes[name], parts.inputs)

        biases = {name: self.vector(name + ".bias", sizes[name]) for name in sizes if biased}
        layer = self.ops.linear(
            joined({name: weight(name) for name in sizes}), joined(biases) if biased else None
        )
        if self._lora and tunable:
            layer = self._lora.wrap(layer, parts, self.spec.names.bases)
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
