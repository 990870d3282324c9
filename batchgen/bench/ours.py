"""batchgen as a contender."""

import math

import torch

from batchgen import __version__
from batchgen.attention.contract import Batch, Heads, Rule, plan_on
from batchgen.bench.contender import Contender
from batchgen.bench.workloads import SCHEMA, TEMPERATURE, Item
from batchgen.data.errors import BatchgenError
from batchgen.data.options import Options
from batchgen.data.request import Request, Tally
from batchgen.data.sampling_params import SamplingParams
from batchgen.engine.llm_engine import LLMEngine


class Batchgen(Contender):
    def __init__(self, options: Options, schema: bool = False) -> None:
        form = {"json": SCHEMA} if schema else None
        flags = SamplingParams(
            temperature=TEMPERATURE, ignore_eos=not schema, structured_outputs=form
        )
        self.llm_engine, self._bias = LLMEngine(options, flags), None
        tokenizer = self.llm_engine.input_processor.tokenizer
        if schema and tokenizer and options.load_format == "dummy":
            # Random weights would stay inside one string. This closes it after some ten tokens.
            self._bias = {
                tokenizer.encode_bare('"')[-1]: TEMPERATURE * math.log(tokenizer.size / 6)
            }
        self.version, self.device = f"batchgen {__version__}", self.llm_engine.setup.platform.device

    def generate(self, items: list[Item]) -> list[int]:
        requests = (
            Request(
                index,
                tuple(item.prompt),
                SamplingParams(max_tokens=item.output_tokens, logit_bias=self._bias),
            )
            for index, item in enumerate(items)
        )
        made = []
        for _, result in self.llm_engine.run(requests, Tally()):
            if result.usage is None:
                raise BatchgenError(f"a request failed: {result.error and result.error.message}")
            made.append(result.usage.completion_tokens)
        self.llm_engine.core.reset()
        return made

    def linear(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ops = self.llm_engine.setup.ops
        with self.llm_engine.setup.platform.active():
            layer = ops.linear(weight, None)
            return layer(ops.operand(x, to=layer))

    def attention(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        setup, (tokens, heads, size) = self.llm_engine.setup, q.shape
        backend = type(setup.attention)(Heads(heads, k.shape[1], size), q.dtype, q.device)
        k, v = (
            x.unflatten(0, (-1, backend.page_size)).transpose(1, 2).contiguous() for x in (k, v)
        )
        plan = backend.plan(Batch.of([tokens], [tokens], [list(range(len(k)))]), tokens)
        with setup.platform.active():
            return backend.attend(q, k, v, plan_on(q.device, plan), Rule(size**-0.5))
