"""The layers after the pooling: a classifier's head, or sentence-transformers' Dense modules."""

from typing import NamedTuple

import torch

from batchgen.models.loader.checkpoint import Checkpoint, RandomCheckpoint, StoredCheckpoint
from batchgen.models.loader.files import ModelFiles
from batchgen.models.loader.weight_files import MODEL_WEIGHTS
from batchgen.models.pooling.sentence_transformers import DENSE_WEIGHTS
from batchgen.ops.interface import Linear, Norm, Ops
from batchgen.ops.torch_ops import ACTIVATIONS
from batchgen.protocol.pooling import DenseSpec

_BASES = ("bert.",)  # BERT keeps the first layer of its head inside the base model.


class Dense(NamedTuple):
    ops: Ops
    linear: Linear
    activation: str
    norm: Norm | None

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        """From float32 [rows, inputs] to float32 [rows, outputs]."""
        ops = self.ops
        x = self.linear(ops.operand(x.to(ops.dtype), to=self.linear))
        x = ACTIVATIONS[self.activation](x.float())
        if self.norm:
            x = ops.add_and_norm(None, x.to(ops.dtype), self.norm, to=None)
        return x.float()


def load_dense(
    spec: DenseSpec, files: ModelFiles, ops: Ops, device: torch.device, dummy: bool
) -> Dense:
    forms = [f"{spec.folder}/{name}" for name in DENSE_WEIGHTS] if spec.folder else MODEL_WEIGHTS
    checkpoint: Checkpoint = (
        RandomCheckpoint(ops.dtype, device)
        if dummy
        else StoredCheckpoint(files, _BASES, (), device, may_score=True, forms=forms)
    )

    def vector(name: str) -> torch.Tensor:
        return checkpoint.take(name, spec.outputs).to(ops.dtype)

    weight = checkpoint.take(spec.name + ".weight", spec.outputs, spec.inputs)
    linear = ops.linear(weight, vector(spec.name + ".bias") if spec.has_bias else None)
    norm = None
    if spec.norm:
        name, eps, has_bias = spec.norm
        bias = vector(name + ".bias") if has_bias else None
        norm = Norm(vector(name + ".weight"), bias, eps, centres=True)
    return Dense(ops, linear, spec.activation, norm)
