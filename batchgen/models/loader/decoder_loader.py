"""Assemble a decoder from a spec and a checkpoint: its tables, norms, linear layers and experts."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from batchgen.data.errors import BatchgenError
from batchgen.models.base import LoadContext
from batchgen.models.decoder import Decoder, PerLayerEmbeddings, Sublayer
from batchgen.models.layers import MLP, Attention, Block, MoE, PerLayerInput
from batchgen.models.loader.checkpoint import Checkpoint, RandomCheckpoint, StoredCheckpoint
from batchgen.models.loader.files import ModelFiles
from batchgen.models.lora.layers import LoraManager, PackedModules
from batchgen.models.spec import Spec
from batchgen.ops.interface import HeadNorms, Linear, Norm, Ops, Routing, Stack

_FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # A code's top bit is its sign.
_FP4_BLOCK = 32  # weights that share an exponent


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

    def vector(self, name: str, *shape: int) -> torch.Tensor:
        vector = self.checkpoint.take(name, *shape).to(self.ops.dtype)
        self.nbytes += vector.nbytes
        return vector


def load_decoder(spec: Spec, files: ModelFiles, loading: LoadContext) -> Decoder:
    names, device = spec.names, loading.device
    checkpoint: Checkpoint = (
        RandomCheckpoint(spec.stored_dtype, device)
        if loading.dummy
        else StoredCheckpoint(files, names.bases, names.unused, device)
    )
    weights = Weights(spec, checkpoint, loading.ops, loading.lora)
    embedding, head = _embedding_and_head(weights)
    per_layer_embeddings = _per_layer_embeddings(weights) if spec.per_layer_input_size else None
    positions = project_in = project_out = None
    if names.positions:
        rows = spec.context + spec.position_offset
        positions = weights.table(names.positions, rows, spec.hidden_size)[spec.position_offset :]
    if names.projections:
        (inward, outward), wide, narrow = names.projections, spec.hidden_size, spec.embedding_size
        project_in = weights.linear(PackedModules([inward], [wide], narrow), tunable=False)
        project_out = weights.linear(PackedModules([outward], [narrow], wide), tunable=False)

    sublayers: list[Sublayer] = []
    for index in range(len(spec.layers)):
        sublayers += _LayerLoader(weights, index).sublayers()
        loading.on_layer(index + 1, len(spec.layers))
    if spec.norm_after:  # A norm after one block is a norm before the next.
        *norms, final_norm = [None, *(sublayer.norm for sublayer in sublayers)]
        sublayers = [
            sublayer._replace(norm=norm) for sublayer, norm in zip(sublayers, norms, strict=True)
        ]
    else:
        final_norm = weights.norm(names.final_norm, spec.hidden_size, replaces=True)

    checkpoint.finish()
    if loading.lora:
        loading.lora.finish(names.unused)
    ropes = {layer.rope for layer in spec.layers if layer.rope}
    return Decoder(
        spec=spec,
        ops=loading.ops,
        embed_tokens=embedding,
        embed_positions=positions,
        per_layer_embeddings=per_layer_embeddings,
        frequencies={rope: rope.frequencies.to(device) for rope in ropes},
        project_in=project_in,
        sublayers=sublayers,
        final_norm=final_norm,
        project_out=project_out,
        lm_head=head,
        nbytes=weights.nbytes,
    )


def _embedding_and_head(weights: Weights) -> tuple[torch.Tensor, Linear]:
    """A tied pair may be stored under either name. If both are stored, both are used."""
    spec, checkpoint = weights.spec, weights.checkpoint
    both = [spec.names.embedding, weights.stored(spec.names.heads)]
    shape = (spec.vocab_size, spec.embedding_size)
    if spec.tied and not all(checkpoint.has(name + ".weight") for name in both):
        weight = embedding = weights.table(weights.stored(both), *shape)
    else:
        embedding = weights.table(both[0], *shape)
        weight = checkpoint.take(both[1] + ".weight", *shape)
    head = weights.ops.linear(weight, None)
    if getattr(head, "weight", None) is not embedding:
        weights.nbytes += head.nbytes
    return embedding, head


def _per_layer_embeddings(weights: Weights) -> PerLayerEmbeddings:
    spec = weights.spec
    together = len(spec.layers) * spec.per_layer_input_size
    return PerLayerEmbeddings(
        weights.table("embed_tokens_per_layer", spec.vocab_size, together),
        weights.linear(PackedModules(["per_layer_model_projection"], [together], spec.hidden_size)),
        weights.norm("per_layer_projection_norm", spec.per_layer_input_size),
    )


class _LayerLoader:
    def __init__(self, weights: Weights, index: int) -> None:
        self._weights, self._index = weights, index
        self._spec, self._names = weights.spec, weights.spec.names
        self._layer = weights.spec.layers[index]

    def sublayers(self) -> list[Sublayer]:
        spec, names = self._spec, self._names
        after = names.update_norms or (None, None)
        sublayers = [
            self._sublayer(names.attention_norm, self._attention(), after[0]),
            self._sublayer(names.mlp_norm, self._mlp(), after[1], spec.parallel),
        ]
        if spec.per_layer_input_size:
            norm = "layers.{}.post_per_layer_input_norm"
            sublayers.append(self._sublayer(None, self._layer_input(), norm))
        if names.layer_factor:
            factor = self._weights.checkpoint.take(names.layer_factor.format(self._index), 1)
            sublayers[-1] = sublayers[-1]._replace(factor=factor.item())
        return sublayers

    def _sublayer(
        self, before: str | None, block: Block, after: str | None, parallel: bool = False
    ) -> Sublayer:
        spec, load = self._spec, self._weights.norm
        norm, update_norm = (
            load(name.format(self._index), spec.hidden_size, spec.norm_after) if name else None
            for name in (before, after)
        )
        return Sublayer(norm, block, update_norm, parallel=parallel)

    def _attention(self) -> Attention:
        spec, names, layer = self._spec, self._names, self._layer
        (queries, keys, size), writes, rule = layer.heads, layer.reads is None, layer.rule
        parts, outputs, order = names.qkv, [queries * size, keys * size, keys * size], None
        if layer.values_from_keys:
            parts = (parts[0], parts[1], parts[1])
        if not writes:
            parts, outputs = parts[:1], outputs[:1]
        elif len(parts) == 1:
            outputs = [sum(outputs)]
        if names.qkv_by_head:
            order = (
                torch.arange(outputs[0], device="cpu").view(-1, 3, size).transpose(0, 1).flatten()
            )
        if names.sinks:
            sinks = self._weights.vector(names.sinks.format(self._index), queries)
            rule = replace(rule, sinks=sinks.float())

        source = self._index if layer.reads is None else layer.reads
        return Attention(
            qkv_proj=self._linear("qkv", parts, outputs, spec.hidden_size, order),
            qk_norms=self._head_norms(writes),
            rope=layer.rope,
            rule=rule,
            cache_index=sum(earlier.reads is None for earlier in spec.layers[:source]),
            writes_cache=writes,
            o_proj=self._linear("o_proj", [names.o_proj], [spec.hidden_size], queries * size),
        )

    def _head_norms(self, writes: bool) -> HeadNorms | None:
        if not self._names.query_key_norms:
            return None
        (query, key), size = self._names.query_key_norms, self._layer.heads.size
        return HeadNorms(
            self._weights.norm(query.format(self._index), size).weight,
            self._weights.norm(key.format(self._index), size).weight if writes else None,
            self._spec.norm_eps,
            self._spec.norm_values,
        )

    def _mlp(self) -> Block:
        spec, names, inner = self._spec, self._names, self._layer.intermediate_size
        if self._layer.routing:
            return _load_moe(self._weights, self._index, self._layer.routing, inner)
        outputs = [inner * (1 + spec.gated) // len(names.mlp_in)] * len(names.mlp_in)
        return MLP(
            gate_up_proj=self._linear("mlp", names.mlp_in, outputs, spec.hidden_size),
            activation=spec.activation,
            gated=spec.gated,
            down_proj=self._linear("mlp", [names.mlp_out], [spec.hidden_size], inner),
        )

    def _layer_input(self) -> PerLayerInput:
        spec, inner = self._spec, self._spec.per_layer_input_size
        return PerLayerInput(
            per_layer_input_gate=self._linear(
                "mlp", ["layers.{}.per_layer_input_gate"], [inner], spec.hidden_size
            ),
            activation=spec.activation,
            layer_index=self._index,
            per_layer_projection=self._linear(
                "mlp", ["layers.{}.per_layer_projection"], [spec.hidden_size], inner
            ),
        )

    def _linear(
        self,
        kind: str,
        names: Sequence[str],
        outputs: list[int],
        inputs: int,
        order: torch.Tensor | None = None,
    ) -> Linear:
        parts = PackedModules([name.format(self._index) for name in names], outputs, inputs, order)
        return self._weights.linear(parts, biased=kind in self._spec.biases)


def _load_moe(weights: Weights, index: int, routing: Routing, intermediate_size: int) -> MoE:
    """From any of the layouts in which checkpoints keep their experts."""
    spec, names, biased = weights.spec, weights.spec.names, "mlp" in weights.spec.biases
    home = weights.stored([m.format(index) for m in names.moe], f".{names.router}.weight")
    shapes = (
        (routing.experts, 2 * intermediate_size, spec.hidden_size),
        (routing.experts, spec.hidden_size, intermediate_size),
    )
    fused = [f"{home}.experts.{part}_proj" for part in ("gate_up", "down")]

    if biased:
        gate_up, down = (_gpt_oss(weights, *pair) for pair in zip(fused, shapes, strict=True))
        gate_up = Stack(*(torch.cat([x[:, 0::2], x[:, 1::2]], 1) for x in gate_up if x is not None))
    elif weights.checkpoint.has(f"{home}.experts.0.{names.expert_parts[0]}.weight"):
        gate_up = _one_by_one(weights, home, names.expert_parts[:2], shapes[0])
        down = _one_by_one(weights, home, names.expert_parts[2:], shapes[1])
    else:
        gate_up, down = (Stack(weights.checkpoint.take(fused[i], *shapes[i]), None) for i in (0, 1))

    experts = weights.ops.experts(gate_up, down, routing, spec.activation)
    weights.nbytes += experts.nbytes
    router = PackedModules([f"{home}.{names.router}"], [routing.experts], spec.hidden_size)
    return MoE(router=weights.linear(router, biased, tunable=False), experts=experts)


def _one_by_one(
    weights: Weights, home: str, parts: tuple[str, ...], shape: tuple[int, int, int]
) -> Stack:
    experts, outputs, inputs = shape
    names = [
        f"{home}.experts.{expert}.{part}.weight" for expert in range(experts) for part in parts
    ]
    tensors = [weights.checkpoint.take(name, outputs // len(parts), inputs) for name in names]
    return Stack(torch.cat(tensors).view(shape), None)


def _gpt_oss(weights: Weights, name: str, shape: tuple[int, int, int]) -> Stack:
    """Its weights are MXFP4 or else transposed, and the rows of its gates alternate with others."""
    (experts, outputs, inputs), take = shape, weights.checkpoint.take
    if weights.checkpoint.has(name + "_blocks"):
        blocks = (experts, outputs, inputs // _FP4_BLOCK)
        codes = take(name + "_blocks", *blocks, _FP4_BLOCK // 2, packed=True)
        weight = expand_mxfp4(name, codes, take(name + "_scales", *blocks, packed=True))
    else:
        weight = take(name, experts, inputs, outputs).mT.contiguous()
    return Stack(weight, weights.vector(name + "_bias", experts, outputs))


def expand_mxfp4(name: str, codes: torch.Tensor, exponents: torch.Tensor) -> torch.Tensor:
    """Two codes to a byte, the low half first, to bfloat16. That holds every weight exactly."""
    if exponents.max() > 252:
        raise BatchgenError(f"{name} has an MXFP4 scale that is NaN or too large for float32")

    def table(values: list[float] | list[list[float]]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.float32, device=codes.device)

    signed = [sign * size for sign in (1.0, -1.0) for size in _FP4_MAGNITUDES]
    pairs = table([[signed[byte & 15], signed[byte >> 4]] for byte in range(256)])
    scales = table([2.0 ** (exponent - 127) for exponent in range(253)])
    out = codes.new_empty((*codes.shape, 2), dtype=torch.bfloat16)
    for expert, own_codes, own_exponents in zip(out, codes, exponents, strict=True):
        expert.copy_(pairs[own_codes.int()] * scales[own_exponents.int()][..., None, None])
    return out.flatten(2)
