"""The weights of a linear layer or of a layer of experts, whether quantised or not."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from batchgen.models.loader.checkpoint import Checkpoint, RandomCheckpoint
from batchgen.models.quantization import formats
from batchgen.models.quantization.config import MXFP4, Quantization, Scheme
from batchgen.models.quantization.dummy import random_quantized
from batchgen.models.spec import Names
from batchgen.ops.quantized import Matrix, Quantized, with_rows
from batchgen.protocol.errors import BatchgenError

_NARROW = (  # Quantisers leave these out, like routers.
    *("in_proj_a", "in_proj_b", "in_proj_ba", "index_qk_proj"),
    *("input_mix_weight_down", "input_mix_weight_up", "block_inject_weight"),
)


class Matrices:
    def __init__(
        self, checkpoint: Checkpoint, quantization: Quantization | None, names: Names
    ) -> None:
        self._checkpoint, self._quantization, self._names = checkpoint, quantization, names

    @property
    def is_quantized(self) -> bool:
        return self._quantization is not None

    def has(self, module: str) -> bool:
        parts = ("weight", "qweight", "weight_packed")
        return any(self._checkpoint.has(f"{module}.{part}") for part in parts)

    def take(
        self, module: str, outputs: int, inputs: int, rows: torch.Tensor | None = None
    ) -> Matrix:
        """The module's bias, if it should have one, must be taken first.

        With `rows`, only those are kept. A packed or transposed matrix is read whole first.
        """
        weight: Matrix | None = self._quantized(module, outputs, inputs)
        if weight is None and self._names.transposed and module not in self._names.heads:
            weight = self._checkpoint.take(module + ".weight", inputs, outputs).T
        if weight is None:
            return self._checkpoint.take(module + ".weight", outputs, inputs, rows=rows)
        return weight if rows is None else with_rows(weight, lambda x: x[rows])

    def take_experts(
        self,
        name: str,
        shape: tuple[int, int, int],
        transposed: bool,
        own: torch.Tensor | None = None,
    ) -> Matrix:
        """From one tensor. If `transposed`, floats are stored as [experts, inputs, outputs].

        With `own`, only those experts are read.
        """
        checkpoint = self._checkpoint
        experts, outputs, inputs = shape
        read_own = partial(checkpoint.take, rows=own)

        def take(read: Callable[..., torch.Tensor], rows: int, columns: int) -> torch.Tensor:
            if transposed:
                return read(experts, columns, rows).mT.contiguous()
            return read(experts, rows, columns)

        if isinstance(checkpoint, RandomCheckpoint):
            if (weight := self._random(checkpoint, name, shape)) is not None:
                return weight if own is None else weight[own]
        elif checkpoint.has(name + "_blocks"):
            blocks = (experts, outputs, formats.group_count(name, MXFP4, inputs))
            codes = read_own(name + "_blocks", *blocks, 16, dtype=torch.uint8)
            exponents = read_own(name + "_scales", *blocks, dtype=torch.uint8)
            return formats.mxfp4(name, codes.flatten(2), exponents)
        elif self._quantization and checkpoint.peek(name).dtype == formats.FP8:
            scheme = next((s for s in self._quantization.schemes if s.block_rows), None)
            if scheme is None:  # An expert has one scale, or one for its gate and one for the rest.
                halves = checkpoint.peek(name + "_scale_inv").numel() == 2 * experts
                scheme = Scheme("fp8", block_rows=outputs // (1 + halves))
            rows = -(-outputs // (scheme.block_rows or outputs))
            groups = formats.group_count(name, scheme, inputs)
            codes = take(partial(read_own, name, dtype=formats.FP8), outputs, inputs)
            read_scales = partial(formats.take_block_scales, checkpoint, name + "_scale_inv")
            scales = take(read_scales, rows, groups)[slice(None) if own is None else own]
            return formats.fp8(name, scheme, codes, scales, self._quantization.inverse_scales)
        return take(partial(read_own, name), outputs, inputs)

    def _quantized(self, module: str, outputs: int, inputs: int) -> Quantized | None:
        checkpoint, shape = self._checkpoint, (outputs, inputs)
        if isinstance(checkpoint, RandomCheckpoint):
            return self._random(checkpoint, module, shape)
        if self._quantization is None:
            if self.has(module) and not checkpoint.has(module + ".weight"):
                raise BatchgenError(
                    f"{module} is quantised, but config.json has no quantization_config"
                )
            return None
        if not formats.is_quantized(checkpoint, module):
            return None
        checkpoint.drop_if_zero(module + ".bias")  # AutoGPTQ gives one to every layer.
        return formats.LayerReader(checkpoint, self._quantization, module, shape).read()

    def _random(
        self, checkpoint: RandomCheckpoint, module: str, shape: Sequence[int]
    ) -> Quantized | None:
        if self._quantization is None:
            return None
        names = self._names
        home, _, last = module.rpartition(".")
        spared = (*names.heads, names.router, names.shared_expert_gate, *_NARROW)
        aliases = [module]
        if home.endswith(".experts"):  # A config may name each expert. The first stands for all.
            aliases.append(f"{home}.0.{last.removeprefix('gate_')}")
        scheme = self._quantization.scheme_for(
            [base + alias for base in ("", *names.bases) for alias in aliases],
            by_default=not module.endswith(tuple(filter(None, spared))),
        )
        if scheme is None:
            return None
        dtype = torch.float32 if scheme.kind == "fp8" else checkpoint.dtype
        return random_quantized(module, scheme, tuple(shape), dtype, checkpoint.device)
