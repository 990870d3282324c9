"""Other engines as contenders. Each runs in a process of its own, started by `measure_peer`."""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch

from batchgen.bench.contender import Contender, Measurement, measure
from batchgen.bench.workloads import TEMPERATURE, Item
from batchgen.data.errors import BatchgenError

_CONTEXT = 4096
_BATCH = 64  # for transformers, which has no scheduler


class Entry(NamedTuple):
    """What a peer's process is told."""

    peer: str
    model: str
    random_weights: bool
    dtype: str
    device: str
    repeats: int
    items: list[Item]


class Vllm(Contender):
    """vLLM with its defaults, apart from a context that lets it start."""

    def __init__(self, entry: Entry) -> None:
        import vllm

        self._vllm, self.version = vllm, f"vLLM {vllm.__version__}"
        self.device = torch.device(entry.device)
        self._llm = vllm.LLM(
            model=entry.model,
            dtype=entry.dtype,
            load_format="dummy" if entry.random_weights else "auto",
            skip_tokenizer_init=True,
            max_model_len=_CONTEXT,
        )
        # vLLM's worker does this too, but it may be in another process.
        torch.set_float32_matmul_precision(vllm.envs.VLLM_FLOAT32_MATMUL_PRECISION)

    def generate(self, items: list[Item]) -> list[int]:
        fixed = {"temperature": TEMPERATURE, "ignore_eos": True, "detokenize": False}
        results = self._llm.generate(
            [{"prompt_token_ids": item.prompt} for item in items],
            [self._vllm.SamplingParams(max_tokens=item.output_tokens, **fixed) for item in items],
            use_tqdm=False,
        )
        if not self._llm.reset_prefix_cache():
            raise BatchgenError("vLLM would not empty its prefix cache")
        return [len(result.outputs[0].token_ids) for result in results]

    def attention(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor | None:
        """The kernel behind its only float32 backend. This is private, and checked with 0.26."""
        out, (tokens, _, size) = torch.empty_like(q), q.shape
        k, v = k.unflatten(0, (-1, 16)), v.unflatten(0, (-1, 16))

        def ints(values: Any) -> torch.Tensor:
            return torch.tensor(values, dtype=torch.int32, device=q.device)

        try:
            from vllm.v1.attention.ops.triton_unified_attention import unified_attention

            lengths = (ints([0, tokens]), tokens, ints([tokens]), tokens)
            rule, table = (size**-0.5, True, (-1, -1)), ints([range(len(k))])
            unified_attention(q, k, v, out, *lengths, *rule, table, 0, None, None, None)
        except (ImportError, TypeError):
            return None
        return out


class Transformers(Contender):
    """Plain `generate`, on padded batches of requests with about the same output length."""

    def __init__(self, entry: Entry) -> None:
        import transformers

        self.version = f"transformers {transformers.__version__}"
        self.device = torch.device(entry.device)
        maker, dtype = transformers.AutoModelForCausalLM, getattr(torch, entry.dtype)
        if entry.random_weights:
            with self.device:
                config = transformers.AutoConfig.from_pretrained(entry.model)
                self._model = maker.from_config(config, dtype=dtype).eval()
        else:
            self._model = maker.from_pretrained(entry.model, dtype=dtype).to(self.device)
        self._model.generation_config = transformers.GenerationConfig(
            do_sample=True, temperature=TEMPERATURE, top_k=0, pad_token_id=0
        )

    def generate(self, items: list[Item]) -> list[int]:
        order = sorted(range(len(items)), key=lambda index: items[index].output_tokens)
        made = [0] * len(items)
        for start in range(0, len(order), _BATCH):
            batch = order[start : start + _BATCH]
            prompts = [torch.tensor(items[index].prompt) for index in batch]
            padded = torch.nn.utils.rnn.pad_sequence(prompts, True, -1, "left").to(self.device)
            tokens = self._model.generate(
                padded.clamp(min=0),
                attention_mask=(padded >= 0).long(),
                max_new_tokens=items[batch[-1]].output_tokens,
            ).cpu()
            for index in batch:
                made[index] = min(items[index].output_tokens, tokens.shape[1] - padded.shape[1])
        return made


def require_installed(peer: str) -> None:
    package = peer.removesuffix("-tf32")
    if importlib.util.find_spec(package) is None:
        raise BatchgenError(f"--peer {peer} needs the package {package}, which is not installed")


def measure_peer(entry: Entry) -> Measurement:
    """A process of its own gives back all of the peer's memory, and keeps its global settings."""
    environment = dict(os.environ)
    if entry.peer == "vllm-tf32":
        environment["VLLM_FLOAT32_MATMUL_PRECISION"] = "high"
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder, "exchange.json")
        exchange.write_text(json.dumps(entry))
        command = [sys.executable, "-m", __name__, str(exchange)]
        process = subprocess.run(command, env=environment, capture_output=True, check=False)
        if process.returncode:
            last = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise BatchgenError(
                f"--peer {entry.peer} ended with status {process.returncode}: {last}"
            )
        return Measurement(*json.loads(exchange.read_text()))


def _serve(exchange: Path) -> None:
    entry = Entry(*json.loads(exchange.read_text()))
    contender = Transformers(entry) if entry.peer == "transformers" else Vllm(entry)
    items = [Item(*item) for item in entry.items]
    exchange.write_text(json.dumps(measure(contender, items, entry.dtype, entry.repeats)))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
