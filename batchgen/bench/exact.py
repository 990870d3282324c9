"""Check each token of each engine's greedy answers against transformers in float64.

The float64 model reads a prompt and the engine's answer in one pass (teacher forcing). At each of
the answer's tokens, the gap is float64's best logit less its logit for that token. It is 0 where
the engine chose as float64 does. A gap of 1e-5 is a near tie that rounding may settle either way,
and one of 1e-1 is a real error.
"""

import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from batchgen.bench.engines import Batchgen, BenchmarkEngine, Generated, ResolvedOptions
from batchgen.bench.peers import check_peer, load_tokenizer, start_peer
from batchgen.bench.process import in_new_process
from batchgen.bench.workloads import BenchRequest
from batchgen.protocol.errors import BatchgenError, brief
from batchgen.protocol.options import Options

log = logging.getLogger("batchgen")


class _Runs(NamedTuple):
    version: str
    first: list[Generated | None]
    second: list[Generated | None]


def check_exactness(
    items: list[BenchRequest], options: Options, peers: list[str]
) -> dict[str, Any]:
    """The report is what `--json` prints."""
    if unused := {name for item in items for name in item.params} - {"max_tokens", "temperature"}:
        log.warning("The check is greedy, and does not use %s.", ", ".join(sorted(unused)))
    if any(item.params["temperature"] for item in items):
        log.warning("The check is greedy, whatever a line's temperature.")
    items = [
        BenchRequest(item.prompt, {"temperature": 0.0, "max_tokens": item.params["max_tokens"]})
        for item in items
    ]
    for peer in peers:
        check_peer(peer, items)

    log.info("Answering in batchgen, twice")
    [(ours, resolved)] = in_new_process("batchgen", _in_batchgen, options, items)
    options = resolved.for_peers(options)
    runs = {"batchgen": ours}
    # Peers get the same token ids, so that only the arithmetic can differ.
    items = [
        BenchRequest({"prompt_token_ids": answer.prompt}, item.params)
        for item, answer in zip(items, ours.first, strict=True)
        if answer
    ]
    if not items:
        raise BatchgenError("no request ran, so there is nothing to check")
    for peer in peers:
        log.info("Answering in %s, twice", peer)
        [runs[peer]] = in_new_process(f"--peer {peer}", _in_peer, peer, options, items)

    log.info("Checking every token in float64")
    reference = Float64Reference(options)
    return {
        "format_version": 1,
        "workload": "exact",
        "model": options.model,
        "dtype": options.dtype,
        "device": resolved.device_name,
        "torch": torch.__version__,
        "requests": len(items),
        "engines": [{"engine": name} | _verdict(run, reference) for name, run in runs.items()],
    }


def _in_batchgen(
    options: Options, items: list[BenchRequest]
) -> Iterator[tuple[_Runs, ResolvedOptions]]:
    engine = Batchgen(options)
    yield _twice(engine, items), engine.resolved


def _in_peer(peer: str, options: Options, items: list[BenchRequest]) -> Iterator[_Runs]:
    yield _twice(start_peer(peer, options, items), items)


def _twice(engine: BenchmarkEngine, items: list[BenchRequest]) -> _Runs:
    return _Runs(engine.version, engine.prepare(items)(), engine.prepare(items)())


def _verdict(runs: _Runs, reference: "Float64Reference") -> dict[str, Any]:
    answers = [(answer.prompt, answer.outputs[0]) for answer in runs.first if answer]
    gaps = reference.largest_gaps(answers)
    return {
        "version": runs.version,
        "output_tokens": sum(len(output) for _, output in answers),
        "answers_off_path": sum(gap > 0 for gap in gaps),
        "largest_gap": max(gaps),
        "answers_changed": sum(a != b for a, b in zip(runs.first, runs.second, strict=True)),
    }


class Float64Reference:
    """transformers' own code for a model, with its plain attention, in float64."""

    def __init__(self, options: Options) -> None:
        from transformers import AutoModelForCausalLM

        self._device, self._widened = torch.device(options.device), _Widened()
        # Embeddings are often padded past the tokenizer's last token.
        self._vocabulary = 1 + max(load_tokenizer(options).get_vocab().values())
        try:
            self._model = AutoModelForCausalLM.from_pretrained(
                options.model,
                revision=options.revision,
                dtype=torch.float64,
                attn_implementation="eager",
                experts_implementation="eager",
            ).to(self._device)
        except (OSError, RuntimeError, TypeError, ValueError) as error:
            raise BatchgenError(f"cannot load {options.model} in float64: {brief(error)}") from None
        # Rotary sines and cosines are constants of the model. They were float32 in training, and
        # engines make the same table, so a finer one would measure another model.
        for module in self._model.modules():
            if type(module).__name__.endswith("RotaryEmbedding"):
                module.register_forward_pre_hook(lambda *_: self._widened.pause(True))
                module.register_forward_hook(lambda *_: self._widened.pause(False))

    def largest_gaps(self, answers: Sequence[tuple[list[int], list[int]]]) -> list[float]:
        """For each prompt and its output, the largest gap among the output's tokens."""
        config = self._model.config.get_text_config()
        room = 2**29 if self._device.type == "cuda" else 2**25  # numbers in the largest tensor
        lengths = [len(prompt) + len(output) for prompt, output in answers]
        order = sorted(range(len(answers)), key=lambda index: -lengths[index])
        gaps: dict[int, float] = {}
        while len(gaps) < len(order):
            length = lengths[order[len(gaps)]]
            largest = length * max(config.vocab_size, config.num_attention_heads * length)
            batch = order[len(gaps) : len(gaps) + max(1, room // largest)]
            try:
                found = self._batch_gaps([answers[index] for index in batch])
            except torch.OutOfMemoryError:
                raise BatchgenError(
                    f"float64 ran out of memory on {length:,} tokens: check shorter prompts"
                ) from None
            gaps.update(zip(batch, found, strict=True))
        return [gaps[index] for index in range(len(answers))]

    @torch.inference_mode()
    def _batch_gaps(self, answers: list[tuple[list[int], list[int]]]) -> list[float]:
        def padded(rows: list[list[int]]) -> torch.Tensor:
            tensors = [torch.tensor(row) for row in rows]
            return torch.nn.utils.rnn.pad_sequence(tensors, True, -1).to(self._device)

        # Padding is on the right, where causal attention hides it. A target of -1 is not checked.
        tokens = padded([(prompt + output)[:-1] for prompt, output in answers]).clamp(min=0)
        skipped = min(len(prompt) for prompt, _ in answers) - 1
        targets = padded([[-1] * (len(p) - 1 - skipped) + output for p, output in answers])
        kept = targets.shape[1]
        with self._widened:
            logits = self._model(tokens, use_cache=False, logits_to_keep=kept).logits[:, -kept:]
        chosen = logits.gather(2, targets.clamp(min=0)[..., None])[..., 0]
        gaps: torch.Tensor = logits[..., : self._vocabulary].amax(2) - chosen
        gaps[targets < 0] = 0
        if gaps.isnan().any():
            raise BatchgenError("transformers gave logits that are not numbers in float64")
        return gaps.amax(1).clamp(min=0).tolist()


class _Widened(TorchFunctionMode):
    """Turns each request for float32 into one for float64.

    Whatever the model's type, transformers casts to float32 for norms, softmax and routing. That
    is a step up from 16 bits, but here it would put float32's rounding into the reference.
    """

    _paused = False

    def pause(self, paused: bool) -> None:
        self._paused = paused

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen(value: object) -> object:
            return torch.float64 if value is torch.float32 and not self._paused else value

        if func is torch.Tensor.float and not self._paused:
            func = torch.Tensor.double
        return func(*map(widen, args), **{k: widen(v) for k, v in (kwargs or {}).items()})
