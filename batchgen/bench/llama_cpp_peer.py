"""llama.cpp as a benchmark engine on a CPU, through the C interface in llama-cpp-python.

pip compiles that package for the machine. The model's own weights are written to a temporary GGUF
file. llama.cpp keeps its defaults, which include a 16-bit cache, and gets batchgen's threads.
"""

import importlib.util
import itertools
import tempfile
from pathlib import Path
from typing import Any

import torch

from batchgen.bench.engines import BenchmarkEngine, Generate, Generated
from batchgen.bench.workloads import BenchRequest
from batchgen.platforms.cpu import thread_count
from batchgen.protocol.errors import BatchgenError, UsageError
from batchgen.protocol.options import Options

WEIGHT_TYPES = {"llama.cpp": "F32", "llama.cpp-q8_0": "Q8_0"}
_FIELDS = {"max_tokens", "temperature", "ignore_eos"}
_MAX_SEQUENCES = 64  # at a time, as in batchgen on a CPU
_STEP_TOKENS = 2048  # llama.cpp's default


def check(peer: str, items: list[BenchRequest]) -> None:
    if unknown := sorted({name for item in items for name in item.params} - _FIELDS):
        raise UsageError(f"--peer {peer} does not support {', '.join(unknown)}")
    if not all("prompt_token_ids" in i.prompt and i.params.get("ignore_eos") for i in items):
        raise UsageError(f"--peer {peer} runs only token ids with --ignore-eos, as in `bench cpu`")
    if not all(map(importlib.util.find_spec, ("llama_cpp", "gguf"))):
        raise BatchgenError(f"--peer {peer} needs two packages: pip install llama-cpp-python gguf")


class LlamaCpp(BenchmarkEngine):
    def __init__(self, peer: str, options: Options, items: list[BenchRequest]) -> None:
        import llama_cpp

        if (options.device, options.dtype) != ("cpu", "float32") or options.load_format == "dummy":
            raise UsageError(f"--peer {peer} needs --device cpu, --dtype float32 and real weights")
        self._api: Any = llama_cpp
        self.version, self.device = f"llama-cpp-python {llama_cpp.__version__}", torch.device("cpu")
        llama_cpp.llama_backend_init()
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.gguf")
            _write_gguf(path, options, WEIGHT_TYPES[peer])
            loading = llama_cpp.llama_model_default_params()
            loading.n_gpu_layers = 0
            model = llama_cpp.llama_model_load_from_file(bytes(path), loading)
        settings = llama_cpp.llama_context_default_params()
        settings.n_seq_max = min(len(items), _MAX_SEQUENCES)
        longest = max(len(i.prompt["prompt_token_ids"]) + i.params["max_tokens"] for i in items)
        settings.n_ctx = settings.n_seq_max * longest
        settings.n_batch = _STEP_TOKENS
        settings.n_threads = settings.n_threads_batch = thread_count()
        self._context = model and llama_cpp.llama_init_from_model(model, settings)
        if not self._context:
            raise BatchgenError(f"llama.cpp cannot load {options.model}: --verbose shows why")
        self._batch = llama_cpp.llama_batch_init(_STEP_TOKENS, 0, 1)
        self._step([(0, 0, 0, True)])  # This reads in the weights, as its own programs do.

    def kernel_errors(self) -> tuple[None, None]:
        """Its kernels are out of reach."""
        return None, None

    def prepare(self, items: list[BenchRequest]) -> Generate:
        starts = range(0, len(items), _MAX_SEQUENCES)
        return lambda: [x for i in starts for x in self._generate(items[i : i + _MAX_SEQUENCES])]

    def _generate(self, items: list[BenchRequest]) -> list[Generated]:
        api = self._api
        api.llama_memory_clear(api.llama_get_memory(self._context), False)
        prompts = [item.prompt["prompt_token_ids"] for item in items]
        samplers = [self._sampler(item.params["temperature"], i) for i, item in enumerate(items)]
        outputs: list[list[int]] = [[] for _ in items]
        waiting = [
            (sequence, position, token, position == len(prompt) - 1)
            for sequence, prompt in enumerate(prompts)
            for position, token in enumerate(prompt)
        ]
        while waiting:
            step, waiting = waiting[:_STEP_TOKENS], waiting[_STEP_TOKENS:]
            self._step(step)
            drawing = itertools.compress(enumerate(step), (draws for *_, draws in step))
            for row, (sequence, position, _, _) in drawing:
                token = api.llama_sampler_sample(samplers[sequence], self._context, row)
                outputs[sequence].append(token)
                if len(outputs[sequence]) < items[sequence].params["max_tokens"]:
                    waiting.append((sequence, position + 1, token, True))
        for sampler in samplers:
            api.llama_sampler_free(sampler)
        return [Generated(prompt, [made]) for prompt, made in zip(prompts, outputs, strict=True)]

    def _sampler(self, temperature: float, seed: int) -> Any:
        api = self._api
        if not temperature:
            return api.llama_sampler_init_greedy()
        chain = api.llama_sampler_chain_init(api.llama_sampler_chain_default_params())
        api.llama_sampler_chain_add(chain, api.llama_sampler_init_temp(temperature))
        api.llama_sampler_chain_add(chain, api.llama_sampler_init_dist(seed))
        return chain

    def _step(self, rows: list[tuple[int, int, int, bool]]) -> None:
        """A row is a sequence, a position, a token, and whether it needs logits."""
        batch = self._batch
        batch.n_tokens = len(rows)
        for i, row in enumerate(rows):
            batch.seq_id[i][0], batch.pos[i], batch.token[i], batch.logits[i] = row
            batch.n_seq_id[i] = 1
        if status := self._api.llama_decode(self._context, batch):
            raise BatchgenError(f"llama.cpp failed to run a step, with status {status}")


def _write_gguf(path: Path, options: Options, weight_type: str) -> None:
    import gguf
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(options.model, revision=options.revision)
    config = model.config
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default":
        raise UsageError("--peer llama.cpp takes only Llama models with no rotary scaling")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        tensor = parameter.detach().float()
        if ".q_proj." in name or ".k_proj." in name:  # llama.cpp rotates neighbouring elements.
            tensor = (
                tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        kind = gguf.GGMLQuantizationType[weight_type if tensor.dim() == 2 else "F32"]
        data = gguf.quantize(tensor.numpy(), kind)
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
