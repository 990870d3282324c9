"""A checkpoint's own draft model: multi-token prediction (MTP), as Qwen3.5 and Qwen3-Next have it.

It is one more layer, under `mtp.` in the checkpoint, which shares the model's embeddings and its
output head. From a token and the model's hidden state for the token before, it predicts the next:

    x = fc([pre_fc_norm_embedding(embed_tokens[token]), pre_fc_norm_hidden(hidden)])
    logits = lm_head(norm(layer(x)))

Its own hidden state then stands in for the model's, to predict the token after that.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch

from batchgen.models.base import ForwardBatch, LoadContext
from batchgen.models.decoder import Decoder
from batchgen.models.loader.checkpoint import Checkpoint, RandomCheckpoint, StoredCheckpoint
from batchgen.models.loader.decoder_loader import LayerLoader
from batchgen.models.loader.files import ModelFiles, read_json
from batchgen.models.loader.weights import Weights
from batchgen.models.lora.layers import PackedModules
from batchgen.models.quantization.config import read_quantization
from batchgen.models.quantization.formats import IGNORED_TENSORS
from batchgen.models.spec import Names
from batchgen.ops.interface import Linear, Norm
from batchgen.protocol.errors import BatchgenError

_FAMILIES = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next")


@dataclass(kw_only=True)
class PredictionHead(Decoder):
    embedding_norm: Norm
    hidden_norm: Norm
    fc: Linear
    # The runner writes a row here for each token of a pass. A graph needs a fixed address.
    earlier_hidden: torch.Tensor

    def _embed(self, batch: ForwardBatch) -> torch.Tensor:
        embedded = super()._embed(batch)
        embedded = self.ops.add_and_norm(None, embedded, self.embedding_norm, to=None)
        hidden = self.earlier_hidden[: len(embedded)]
        hidden = self.ops.add_and_norm(None, hidden, self.hidden_norm, to=None)
        return self._project(self.fc, torch.cat([embedded, hidden], 1))


def require_prediction_head(files: ModelFiles) -> None:
    stored = read_json(files.require("config.json"))
    family, text = stored.get("model_type"), stored.get("text_config") or stored
    if family not in _FAMILIES:
        raise BatchgenError(
            f"--draft-model mtp runs the prediction heads of Qwen3.5 and Qwen3-Next, and "
            f"{files.name} has model_type {family}"
        )
    if text.get("mtp_num_hidden_layers", 1) != 1 or text.get("mtp_use_dedicated_embeddings"):
        raise BatchgenError(
            f"--draft-model mtp needs a head of one layer that shares the model's embeddings, "
            f"and the config of {files.name} describes none"
        )


def load_prediction_head(
    target: Decoder, files: ModelFiles, loading: LoadContext, max_tokens: int
) -> PredictionHead:
    layer = next(layer for layer in reversed(target.spec.layers) if layer.heads)
    spec = dataclasses.replace(target.spec, layers=(layer,), names=_in_head(target.spec.names))
    quantization = read_quantization(files, read_json(files.require("config.json")))
    ignored = IGNORED_TENSORS if quantization else ()
    checkpoint: Checkpoint = (
        RandomCheckpoint(spec.stored_dtype, loading.device)
        if loading.dummy
        else StoredCheckpoint(files, spec.names.bases, (), loading.device, ignored)
    )
    weights, size = Weights(spec, checkpoint, loading.ops, None, quantization), spec.hidden_size
    if not (loading.dummy or weights.matrices.has("mtp.fc")):
        raise BatchgenError(f"--draft-model mtp: {files.name} was saved without its mtp.* tensors")

    own: dict[str, Any] = dict(
        spec=spec,
        fc=weights.linear(PackedModules(["mtp.fc"], [size], 2 * size)),
        embedding_norm=weights.norm("mtp.pre_fc_norm_embedding", size),
        hidden_norm=weights.norm("mtp.pre_fc_norm_hidden", size),
        sublayers=LayerLoader(weights, 0).sublayers(),
        final_norm=weights.norm("mtp.norm", size, replaces=True),
        earlier_hidden=torch.zeros(
            max_tokens, size, dtype=loading.ops.dtype, device=loading.device
        ),
        lora=None,
        offloader=loading.offloader,
    )
    shared = {field.name: getattr(target, field.name) for field in dataclasses.fields(target)}
    own["nbytes"] = weights.nbytes
    return PredictionHead(**shared | own)


def _in_head(names: Names) -> Names:
    """The head's layer has the names of the model's layers, after `mtp.`."""

    def moved(value: object) -> object:
        if isinstance(value, tuple):
            return tuple(map(moved, value))
        return f"mtp.{value}" if isinstance(value, str) and value.startswith("layers.") else value

    return Names._make(map(moved, names))
