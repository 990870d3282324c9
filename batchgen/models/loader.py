"""Assemble a decoder from a spec and a checkpoint."""

from collections.abc import Sequence

import torch

from batchgen.models.checkpoint import Checkpoint, RandomCheckpoint, StoredCheckpoint
from batchgen.models.contract import Loading, Parts, Tuning
from batchgen.models.decoder import Decoder, Layer
from batchgen.models.files import ModelFiles
from batchgen.models.spec import Rope, Spec
from batchgen.ops.contract import Linear, Norm, Ops


def load_decoder(spec: Spec, files: ModelFiles, loading: Loading) -> Decoder:
    ops, device, dummy, tuning, on_layer = loading
    checkpoint: Checkpoint = (
        RandomCheckpoint(spec.stored_dtype, device)
        if dummy
        else StoredCheckpoint(files, spec.names.base, device)
    )
    loader, names, depth = _Loader(spec, checkpoint, ops, tuning), spec.names, len(spec.rules)
    embedding, head = loader.embedding_and_head()
    positions = project_in = project_out = None
    if names.positions:
        rows = spec.context + spec.position_offset
        positions = loader.table(names.positions, rows, spec.width)[spec.position_offset :]
    if names.projections:
        project_in = loader.linear(names.projections[:1], [spec.width], spec.embedding_width)
        project_out = loader.linear(names.projections[1:], [spec.embedding_width], spec.width)

    # The norms in the order in which they run: before each block and at the end, or after each.
    order = [
        name.format(i) for i in range(depth) for name in (names.attention_norm, names.mlp_norm)
    ]
    norms = [loader.norm(name, spec.width, replaces=spec.norm_after) for name in order]
    first_norm = None
    if not spec.norm_after:
        first_norm, *norms = [*norms, loader.norm(names.final_norm, spec.width, replaces=True)]

    layers = []
    for index in range(depth):
        layers.append(loader.layer(index, norms[2 * index], norms[2 * index + 1]))
        on_layer(index + 1, depth)
    checkpoint.finish()
    if tuning:
        tuning.finish()
    return Decoder(
        spec=spec,
        ops=ops,
        embedding=embedding,
        positions=positions,
        rope=spec.rope and Rope(spec.rope.frequencies.to(embedding.device), spec.rope.amplitude),
        project_in=project_in,
        first_norm=first_norm,
        layers=layers,
        project_out=project_out,
        head=head,
        nbytes=sum(loader.sizes),
    )


class _Loader:
    def __init__(self, spec: Spec, checkpoint: Checkpoint, ops: Ops, tuning: Tuning | None) -> None:
        self._spec, self._checkpoint, self._ops, self._tuning = spec, checkpoint, ops, tuning
        self.sizes: list[int] = []  # bytes held on the device

    def embedding_and_head(self) -> tuple[torch.Tensor, Linear]:
        """A tied pair may be stored under either name. If both are stored, both are used."""
        spec, names = self._spec, self._spec.names
        stored = [n for n in (names.embedding, names.head) if self._checkpoint.has(n + ".weight")]
        shape = (spec.vocabulary, spec.embedding_width)
        if spec.tied and len(stored) < 2:
            weight = embedding = self.table((*stored, names.embedding)[0], *shape)
        else:
            embedding = self.table(names.embedding, *shape)
            weight = self._checkpoint.take(names.head + ".weight", *shape)
        head = self._ops.linear(weight, None)
        if getattr(head, "weight", None) is not embedding:
            self.sizes.append(head.nbytes)
        return embedding, head

    def layer(self, index: int, middle_norm: Norm, end_norm: Norm) -> Layer:
        spec, names, (queries, keys, size) = self._spec, self._spec.names, self._spec.heads

        def block(kind: str, parts: Sequence[str], outputs: list[int], inputs: int) -> Linear:
            own = [part.format(index) for part in parts]
            layer = self.linear(own, outputs, inputs, kind in spec.biases, names.transposed)
            if self._tuning:
                layer = self._tuning.wrap(layer, Parts(own, outputs, inputs), [names.base])
                self.sizes[-1] = layer.nbytes
            return layer

        qkv = [queries * size, keys * size, keys * size]
        norms = [self.norm(name.format(index), size) for name in names.query_key_norms or ()]
        return Layer(
            qkv=block("qkv", names.qkv, qkv if len(names.qkv) == 3 else [sum(qkv)], spec.width),
            query_key_norms=(norms[0], norms[1]) if norms else None,
            rule=spec.rules[index],
            attention_out=block("attention_out", [names.attention_out], [spec.width], qkv[0]),
            middle_norm=middle_norm,
            mlp_in=block("mlp", names.mlp_in, [spec.mlp_width] * len(names.mlp_in), spec.width),
            mlp_out=block("mlp", [names.mlp_out], [spec.width], spec.mlp_width),
            end_norm=end_norm,
        )

    def linear(
        self,
        names: Sequence[str],
        outputs: list[int],
        inputs: int,
        biased: bool = False,
        transposed: bool = False,
    ) -> Linear:
        """One layer whose outputs are those of the named layers, side by side."""
        take, weights, biases = self._checkpoint.take, [], []
        for name, size in zip(names, outputs, strict=True):
            weight = name + ".weight"
            weights.append(
                take(weight, inputs, size).T if transposed else take(weight, size, inputs)
            )
            if biased:
                biases.append(self._vector(name + ".bias", size))
        layer = self._ops.linear(
            torch.cat(weights).contiguous(), torch.cat(biases) if biased else None
        )
        self.sizes.append(layer.nbytes)
        return layer

    def norm(self, name: str, size: int, replaces: bool = False) -> Norm:
        spec, weight, bias = self._spec, None, None
        if spec.norm_weights:
            weight = self._vector(name + ".weight", size)
            bias = self._vector(name + ".bias", size) if "norm" in spec.biases else None
        return Norm(weight, bias, spec.norm_eps, spec.layer_norm, replaces)

    def table(self, name: str, rows: int, width: int) -> torch.Tensor:
        """An embedding. A float32 run widens each row as it is looked up, and loses nothing."""
        table = self._checkpoint.take(name + ".weight", rows, width)
        if self._ops.dtype != torch.float32:
            table = table.to(self._ops.dtype)
        self.sizes.append(table.nbytes)
        return table

    def _vector(self, name: str, size: int) -> torch.Tensor:
        vector = self._checkpoint.take(name, size).to(self._ops.dtype)
        self.sizes.append(vector.nbytes)
        return vector
