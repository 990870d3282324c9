"""vLLM and transformers as benchmark engines. Each is given a process of its own."""

import importlib.util
import os
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from batchgen.bench import llama_cpp_peer
from batchgen.bench.engines import (
    LOGPROB_VALUE,
    BenchmarkEngine,
    Generate,
    Generated,
    in_rounds,
    sampling_params,
)
from batchgen.bench.workloads import BenchRequest
from batchgen.frontend.prompts.chat import read_chat_template
from batchgen.protocol.errors import BatchgenError, UsageError
from batchgen.protocol.options import Options

_FIELDS = {"max_tokens", "temperature", "top_p", "top_k", "min_p", "n", "repetition_penalty"}
_FIELDS |= {"stop", "ignore_eos", "min_tokens", "logprobs", "prompt_logprobs"}
_VLLM_FIELDS = {"seed", "frequency_penalty", "presence_penalty", "logit_bias", "stop_token_ids"}


def check_peer(peer: str, items: list[BenchRequest]) -> None:
    """Refuse, before any model is loaded, a peer that is missing or cannot do the same work."""
    if peer in llama_cpp_peer.WEIGHT_TYPES:
        llama_cpp_peer.check(peer, items)
        return
    package = peer.removesuffix("-tf32")
    if importlib.util.find_spec(package) is None:
        raise BatchgenError(f"--peer {peer} needs the package {package}, which is not installed")
    known = _FIELDS | _VLLM_FIELDS if package == "vllm" else _FIELDS
    if unknown := sorted({name for item in items for name in item.params} - known):
        raise UsageError(f"--peer {peer} does not support {', '.join(unknown)}")


def start_peer(peer: str, options: Options, items: list[BenchRequest]) -> BenchmarkEngine:
    """`options` names the type and device that batchgen used. `items` are all that it will run."""
    if peer in llama_cpp_peer.WEIGHT_TYPES:
        return llama_cpp_peer.LlamaCpp(peer, options, items)
    has_text = any("prompt_token_ids" not in i.prompt or "stop" in i.params for i in items)
    tokenizes = has_text or options.load_format != "dummy"
    if peer == "vllm-tf32":
        os.environ["VLLM_FLOAT32_MATMUL_PRECISION"] = "high"
    has_images = any(item.has_images for item in items)
    if peer != "transformers":
        return Vllm(options, tokenizes, has_images)
    return (TransformersWithImages if has_images else Transformers)(options, tokenizes)


class Vllm(BenchmarkEngine):
    """vLLM with its defaults, but for two that would hold it back on a multimodal hybrid."""

    def __init__(self, options: Options, tokenizes: bool, has_images: bool = False) -> None:
        import vllm

        self._vllm, self.version = vllm, f"vLLM {vllm.__version__}"
        self._options, self._tokenizes = options, tokenizes
        self.device = torch.device(torch.device(options.device).type, 0)  # It takes the first.
        self._llm = vllm.LLM(
            model=options.model,
            revision=options.revision,
            trust_remote_code=options.trust_remote_code,
            dtype=options.dtype,
            kv_cache_dtype=options.kv_cache_dtype,
            seed=options.seed % 2**32,
            load_format=options.load_format,
            skip_tokenizer_init=not tokenizes,
            max_model_len=options.max_model_len or -1,  # the model's, or else the most that fits
            language_model_only=not has_images,
            mm_processor_kwargs=options.mm_processor_kwargs,
            enable_prefix_caching=True,  # With recurrent layers, it is off unless asked for.
        )
        # vLLM's worker does this too, but it may be in another process.
        torch.set_float32_matmul_precision(vllm.envs.VLLM_FLOAT32_MATMUL_PRECISION)

    def prepare(self, items: list[BenchRequest]) -> Generate:
        if not self._llm.reset_prefix_cache():
            raise BatchgenError("vLLM failed to reset its prefix cache")
        return in_rounds(items, self._round)

    def _round(self, items: list[BenchRequest]) -> Generate:
        params, template = sampling_params(self._params, items), _template(self._options)
        chats = [index for index, item in enumerate(items) if "messages" in item.prompt]
        others = [index for index, item in enumerate(items) if "messages" not in item.prompt]

        def generate() -> list[Generated | None]:
            results = []
            if chats:
                results += self._llm.chat(
                    [items[index].prompt["messages"] for index in chats],
                    [params[index] for index in chats],
                    use_tqdm=False,
                    chat_template=template,
                    chat_template_kwargs=self._options.chat_template_kwargs,
                )
            if others:
                results += self._llm.generate(
                    [dict(items[index].prompt) for index in others],
                    [params[index] for index in others],
                    use_tqdm=False,
                )
            answers = dict(zip(chats + others, map(self._answer, results), strict=True))
            return [answers[index] for index in range(len(items))]

        return generate

    def _params(self, **fields: Any) -> Any:
        fields = {k: list(v) if isinstance(v, tuple) else v for k, v in fields.items()}
        fields["max_tokens"] = max(1, fields["max_tokens"])  # It cannot score without generating.
        return self._vllm.SamplingParams(**fields, detokenize=self._tokenizes)

    @staticmethod
    def _answer(result: Any) -> Generated:
        lists = [result.prompt_logprobs, *(output.logprobs for output in result.outputs)]
        entries = (entry for entries in lists for entry in entries or () if entry)
        read = [min(map(LOGPROB_VALUE, entry.values())) for entry in entries]
        outputs = [list(output.token_ids) for output in result.outputs]
        return Generated(result.prompt_token_ids, outputs, len(read))

    def attention(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor | None:
        """The kernel behind its only float32 backend. This is private, and checked with 0.26."""
        out = torch.empty_like(q)
        tokens, _, size = q.shape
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


class Transformers(BenchmarkEngine):
    """Plain `generate`, on padded batches of requests with about the same output length."""

    _MAKER = "AutoModelForCausalLM"

    def __init__(self, options: Options, tokenizes: bool) -> None:
        import transformers

        self._transformers, self._options = transformers, options
        self.version = f"transformers {transformers.__version__}"
        self.device = torch.device(options.device)
        maker, dtype = getattr(transformers, self._MAKER), getattr(torch, options.dtype)
        name, revision = options.model, options.revision
        if options.load_format == "dummy":
            with self.device:
                config = transformers.AutoConfig.from_pretrained(name, revision=revision)
                self._model = maker.from_config(config, dtype=dtype).eval()
        else:
            self._model = maker.from_pretrained(name, revision=revision, dtype=dtype)
            self._model.to(self.device)
        self._tokenizer: Any = load_tokenizer(options) if tokenizes else None
        ends = self._model.generation_config.eos_token_id
        ends = [*ends] if isinstance(ends, list) else [ends]
        ends.append(self._tokenizer.eos_token_id if self._tokenizer else None)
        self._ends = [token for token in ends if token is not None]
        self._model.generation_config = transformers.GenerationConfig()  # The items say it all.

    def prepare(self, items: list[BenchRequest]) -> Generate:
        return in_rounds(items, self._round)

    def _round(self, items: list[BenchRequest]) -> Generate:
        def generate() -> list[Generated | None]:
            prompts = [self._encode(item.prompt) for item in items]
            answers: dict[int, Generated] = {}
            for batch in self._batches(items, prompts):
                made = self._generate([items[i] for i in batch], [prompts[i] for i in batch])
                answers.update(zip(batch, made, strict=True))
            return [answers[index] for index in range(len(items))]

        return generate

    def _encode(self, prompt: dict[str, Any]) -> Any:
        if "messages" in prompt:
            return self._tokenizer.apply_chat_template(
                prompt["messages"],
                chat_template=_template(self._options),
                add_generation_prompt=True,
                **self._options.chat_template_kwargs or {},
            )["input_ids"]
        return prompt.get("prompt_token_ids") or self._tokenizer.encode(prompt["prompt"])

    @staticmethod
    def _batches(items: list[BenchRequest], prompts: list[list[int]]) -> Iterator[list[int]]:
        """It has no scheduler. A batch has 64 sequences, or fewer if its mask would be huge."""
        alike = defaultdict(list)
        for index in sorted(range(len(items)), key=lambda index: items[index].output_tokens):
            alike[repr(items[index].params | {"max_tokens": None})].append(index)
        for group in alike.values():
            sequences = min(64, 2**29 // max(len(prompts[index]) for index in group) ** 2)
            size = max(1, sequences // items[group[0]].params.get("n", 1))
            yield from (group[start : start + size] for start in range(0, len(group), size))

    @torch.inference_mode()
    def _generate(
        self, items: list[BenchRequest], prompts: list[list[int]], **images: Any
    ) -> list[Generated]:
        params = items[-1].params  # the longest
        n, top = params.get("n", 1), params.get("logprobs")
        ends = [] if params.get("ignore_eos") else self._ends
        settings = {
            "max_new_tokens": max(1, params["max_tokens"]),
            "min_new_tokens": params.get("min_tokens"),
            "repetition_penalty": params.get("repetition_penalty"),
            "stop_strings": list(params.get("stop", ())) or None,
            "eos_token_id": ends or None,
            "pad_token_id": (ends or self._ends or [0])[0],
            "output_logits": top is not None,
            "return_dict_in_generate": True,
        }
        if params["temperature"]:
            settings |= {k: params[k] for k in ("temperature", "top_p", "min_p") if k in params}
            settings |= {"do_sample": True, "top_k": max(0, params.get("top_k", 0))}
        rows = [torch.tensor(prompt) for prompt in prompts for _ in range(n)]
        padded = torch.nn.utils.rnn.pad_sequence(rows, True, -1, "left").to(self.device)
        made = self._model.generate(
            padded.clamp(min=0),
            self._transformers.GenerationConfig(**settings),
            attention_mask=(padded >= 0).long(),
            tokenizer=self._tokenizer,
            **images,
        )
        tokens = made.sequences[:, padded.shape[1] :]
        for step, logits in enumerate(made.logits or ()):
            self._read_logprobs(logits, tokens[:, step], top or 0)

        answers = []
        for item, prompt, samples in zip(items, prompts, tokens.cpu().split(n), strict=True):
            outputs = [
                _through(ends, row) for row in samples[:, : item.output_tokens // n].tolist()
            ]
            if self._tokenizer:
                self._tokenizer.batch_decode(outputs, skip_special_tokens=True)
            logprobs = 0 if top is None else sum(map(len, outputs))
            if "prompt_logprobs" in params:
                ids = torch.tensor(prompt, device=self.device)
                logits = self._model(ids[None], use_cache=False).logits[0, :-1]
                logprobs += len(self._read_logprobs(logits, ids[1:], params["prompt_logprobs"]))
            answers.append(Generated(prompt, outputs, logprobs))
        return answers

    @staticmethod
    def _read_logprobs(logits: torch.Tensor, tokens: torch.Tensor, top: int) -> list[Any]:
        logprobs = logits.float().log_softmax(-1)
        return torch.cat([logprobs.gather(1, tokens[:, None]), logprobs.topk(top)[0]], 1).tolist()


class TransformersWithImages(Transformers):
    """With the model's own processor, on batches that are small enough for their pixels."""

    _MAKER = "AutoModelForImageTextToText"
    _BATCH = 16

    def prepare(self, items: list[BenchRequest]) -> Generate:
        options = self._options
        if any(item.params.get("n", 1) > 1 or "prompt_logprobs" in item.params for item in items):
            raise UsageError("--peer transformers takes neither n nor prompt_logprobs with images")
        processor = self._transformers.AutoProcessor.from_pretrained(
            options.model, revision=options.revision, **options.mm_processor_kwargs or {}
        )
        tokenizer = processor.tokenizer
        tokenizer.padding_side = "left"
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        order = sorted(range(len(items)), key=lambda index: items[index].output_tokens)

        def generate() -> list[Generated | None]:
            answers: dict[int, Generated] = {}
            for start in range(0, len(order), self._BATCH):
                batch = order[start : start + self._BATCH]
                inputs = processor.apply_chat_template(
                    [items[index].prompt["messages"] for index in batch],
                    chat_template=_template(options),
                    add_generation_prompt=True,
                    tokenize=True,
                    return_dict=True,
                    return_tensors="pt",
                    processor_kwargs={"padding": True},
                ).to(self.device, self._model.dtype)
                rows = zip(inputs.pop("input_ids"), inputs.pop("attention_mask"), strict=True)
                prompts = [ids[mask > 0].tolist() for ids, mask in rows]
                made = self._generate([items[index] for index in batch], prompts, **inputs)
                answers.update(zip(batch, made, strict=True))
            return [answers[index] for index in range(len(items))]

        return generate


def load_tokenizer(options: Options) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(
        options.model, revision=options.revision, trust_remote_code=options.trust_remote_code
    )


def _template(options: Options) -> str | None:
    return read_chat_template(options.chat_template) if options.chat_template else None


def _through(ends: list[int], tokens: list[int]) -> list[int]:
    """Without the padding that follows the first end token."""
    return tokens[: next((i + 1 for i, token in enumerate(tokens) if token in ends), None)]
