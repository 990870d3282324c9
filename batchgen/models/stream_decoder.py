"""The forward pass of a family whose residual is several streams: see `streams.py`."""

from dataclasses import dataclass
from typing import cast

import torch

from batchgen.models.base import ForwardBatch
from batchgen.models.decoder import Decoder
from batchgen.models.history import History
from batchgen.models.layers import ForwardContext
from batchgen.models.ngram_embedding import NgramEmbedding
from batchgen.models.streams import HyperConnection, StreamUpdate


@dataclass(kw_only=True)
class StreamDecoder(Decoder):
    """Each layer is attention or a recurrent block, and then an MLP or experts."""

    ngrams: dict[int, NgramEmbedding]  # by the sublayer that each comes before
    final_connection: HyperConnection

    def forward(self, batch: ForwardBatch, rows: torch.Tensor | None = None) -> torch.Tensor:
        if self.lora:
            self.lora.row_adapters = batch.lora_ids
        count = self.spec.residual_size // self.spec.hidden_size
        streams = self._embed(batch)[:, None].repeat(1, count, 1)
        history = History(cast(torch.Tensor, batch.chunks), len(streams))
        context = ForwardContext(self.ops, batch, self._angles(batch), {}, None, history)

        update: StreamUpdate | None = None
        for index, sublayer in enumerate(self.offloader.in_turn(self.sublayers)):
            if index in self.ngrams:
                self.ngrams[index](update, streams, context)
                update = None
            connection = cast(HyperConnection, sublayer.connection)
            x, shares = connection(self.ops, update, streams, to=sublayer.block.input_proj)
            update = StreamUpdate(sublayer.block(x, context), shares)
            if index == len(self.sublayers) - 2 and rows is not None:
                # The other tokens have written their keys and states, and need no logits.
                streams = streams[rows]
                update = StreamUpdate(update.parts.index_select(1, rows), shares[rows])
                if self.lora:
                    self.lora.row_adapters = batch.lora_ids[rows]
        hidden: torch.Tensor = self.final_connection(self.ops, update, streams, to=None)[0]
        if self.lora:
            del self.lora.row_adapters  # No tensor may outlive its step, which may be a graph.
        return hidden
