"""Make linear layers, norms and tables from a checkpoint's tensors, and count their bytes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from batchgen.models.layers import MLP
from batchgen.models.loader.checkpoint import Checkpoint
from batchgen.models.lora.layers import LoraManager, PackedModules
from batchgen.models.quantization.config import Quantization
from batchgen.models.quantization.matrices import Matrices
from batchgen.models.quantization.side_by_side import fused_linear
from batchgen.models.spec import Spec
from batchgen.ops.interface import Linear, Norm, Ops

if TYPE_CHECKING:
    from batchgen.models.split import Split, SplitTable


class Weights:
    """A checkpoint's tensors, as the layers, norms and tables that a decoder is made of."""

    def __init__(
        self,
        spec: Spec,
        checkpoint: Checkpoint,
        ops: Ops,
        lora: LoraManager | None,
        quantization: Quantization | None,
        split: "Split | None" = None,
    ) -> None:
        self.spec, self.checkpoint, self.ops, self.lora = spec, checkpoint, ops, lora
        self.split = split  # None if one device holds the whole model
        self.nbytes = 0  # device memory taken by all that was loaded so far
        self.matrices = Matrices(checkpoint, quantization, spec.names)
        self.movable: list[torch.Tensor] = []  # the current layer's tensors that can be offloaded

    def stored(self, names: Sequence[str]) -> str:
        """The first of `names` that the checkpoint has, or else the first of all."""
        return next((name for name in names if self.checkpoint.has(name + ".weight")), names[0])

    def linear(
        self,
        parts: PackedModules,
        biased: bool = False,
        tunable: bool = True,
        runs: Sequence[tuple[int, int]] = (),
    ) -> Linear:
        """`runs` say that the outputs are so many heads of some size, then so many more, and so on.

        Each of several ranks then makes only its own heads. Any other layer is whole on every rank.
        """
        sizes, bias = dict(zip(parts.names, parts.outputs, strict=True)), None
        if biased:
            biases = {name: self.vector(name + ".bias", size) for name, size in sizes.items()}
            bias = torch.cat([biases[name] for name in parts.names])
        rows: dict[str, torch.Tensor] = {}
        order, share = parts.order, None
        if self.split and runs:
            parts, share = self.split.modules(parts, runs)
            rows, order, bias = self.split.rows_to_read(parts, bias)
        own = {
            name: self.matrices.take(name, size, parts.inputs, rows.get(name))
            for name, size in sizes.items()
        }
        layer = fused_linear(self.ops, [own[name] for name in parts.names], bias, order, share)
        self.movable += layer.tensors()
        if self.lora and tunable:
            layer = self.lora.wrap(layer, parts, self.spec.names.bases, share)
        self.nbytes += layer.nbytes
        return layer

    def out_proj(self, name: str, inputs: int, biased: bool) -> Linear:
        """The layer that ends a block. Its input comes from a `linear` with `runs`."""
        outputs = self.spec.hidden_size
        layer = self.linear(PackedModules([name], [outputs], inputs), biased, runs=[(outputs, 1)])
        return self.split.linear(self.ops, layer, inputs, outputs) if self.split else layer

    def mlp(self, inputs: Sequence[str], output: str, intermediate_size: int) -> MLP:
        """`inputs` names one module, or a gate and what it gates."""
        spec, biased = self.spec, "mlp" in self.spec.biases
        sizes = [intermediate_size * (1 + spec.gated) // len(inputs)] * len(inputs)
        gate_up = PackedModules(inputs, sizes, spec.hidden_size)
        runs = [(intermediate_size, 1)] * (1 + spec.gated)
        return MLP(
            gate_up_proj=self.linear(gate_up, biased, runs=runs),
            activation=spec.activation,
            gated=spec.gated,
            down_proj=self.out_proj(output, intermediate_size, biased),
        )

    def norm(self, name: str, size: int, replaces: bool = False) -> Norm:
        spec, weight, bias = self.spec, None, None
        if spec.norm_weights:
            weight = self.vector(name + ".weight", size)
            bias = self.vector(name + ".bias", size) if "norm" in spec.biases else None
            if spec.norm_offset:
                weight = weight.float() + spec.norm_offset
        return Norm(weight, bias, spec.norm_eps, spec.layer_norm, replaces)

    def token_table(self, name: str, width: int) -> "torch.Tensor | SplitTable":
        tokens = self.spec.vocab_size
        if not self.split:
            return self.table(name, tokens, width)
        return self.split.table(self.table(name, tokens, width, self.split.own(tokens)), tokens)

    def table(
        self, name: str, rows: int, width: int, own: torch.Tensor | None = None
    ) -> torch.Tensor:
        """An embedding. A float32 run widens each row as it is looked up, and loses nothing."""
        table = self.checkpoint.take(name + ".weight", rows, width, rows=own)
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
