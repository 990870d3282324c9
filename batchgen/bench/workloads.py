"""The benchmark's workloads, and the shapes of the models that run them with random weights."""

import itertools
import random
from collections.abc import Mapping
from typing import Any, NamedTuple

from batchgen.bench.pages import page_url, questions

TEMPERATURE = 0.6
_FIXED_LENGTH: dict[str, Any] = {"temperature": TEMPERATURE, "ignore_eos": True}
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDING_MODEL, EMBEDDED_TEXTS = "google-bert/bert-base-uncased", 100_000
DOCLING = "ibm-granite/granite-docling-258M"


def _qwen3(width: int, mlp_width: int, layers: int, heads: int, tied: bool) -> dict[str, Any]:
    return {
        "model_type": "qwen3",
        "architectures": ["Qwen3ForCausalLM"],
        "dtype": "bfloat16",
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 151936,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 40960,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "eos_token_id": 151645,
    }


def _qwen3_5(family: str, architecture: str, **sizes: Any) -> dict[str, Any]:
    """Wrapped as it is published, since vLLM knows no other form."""
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    return {
        "model_type": family,
        "architectures": [f"{architecture}ForConditionalGeneration"],
        "dtype": "bfloat16",
        "text_config": {
            **sizes,
            "max_position_embeddings": 262144,
            "rope_parameters": rope | {"mrope_interleaved": True, "mrope_section": [11, 11, 10]},
            "mamba_ssm_dtype": "float32",
            "eos_token_id": 248044,
        },
    }


SHAPES: dict[str, dict[str, Any]] = {  # These run with random weights.
    "qwen3-0.6b": _qwen3(1024, 3072, 28, 16, tied=True),
    "qwen3-8b": _qwen3(4096, 12288, 36, 32, tied=False),
    "gpt-oss-20b": {  # transformers' defaults for the family are those of the larger model.
        "model_type": "gpt_oss",
        "architectures": ["GptOssForCausalLM"],
        "dtype": "bfloat16",
        "num_hidden_layers": 24,
        "num_local_experts": 32,
    },
    "qwen3.5-9b": _qwen3_5("qwen3_5", "Qwen3_5"),  # Here the defaults are the model's own sizes.
    "qwen3.5-27b": _qwen3_5(
        "qwen3_5",
        "Qwen3_5",
        hidden_size=5120,
        intermediate_size=17408,
        num_hidden_layers=64,
        num_attention_heads=24,
        linear_num_value_heads=48,
    ),
    "qwen3.5-35b-a3b": _qwen3_5("qwen3_5_moe", "Qwen3_5Moe"),
    "qwen3.5-35b-a3b-half": _qwen3_5("qwen3_5_moe", "Qwen3_5Moe", num_hidden_layers=20),
    # Not from a published config: Qwen3.5-35B-A3B's sizes, and transformers' defaults for the rest.
    "qwen4-35b-a3b": _qwen3_5(
        "qwen4_moe",
        "Qwen4Moe",
        num_experts=256,
        num_experts_per_tok=8,
        ple_layer_ids=[2],
        output_gate_type="sigmoid",
    ),
    "gemma-4-26b-a4b": {
        "model_type": "gemma4",
        "architectures": ["Gemma4ForConditionalGeneration"],
        "dtype": "bfloat16",
        "text_config": {
            "hidden_size": 2816,
            "intermediate_size": 2112,
            "hidden_size_per_layer_input": 0,
            "num_attention_heads": 16,
            "num_key_value_heads": 8,
            "num_global_key_value_heads": 2,
            "attention_k_eq_v": True,
            "sliding_window": 1024,
            "enable_moe_block": True,
            "num_experts": 128,
            "top_k_experts": 8,
            "moe_intermediate_size": 704,
            "final_logit_softcapping": 30.0,
            "max_position_embeddings": 262144,
        },
    },
}
SHAPES["glm-4.7-flash"] = {  # transformers' defaults for the family are this model's sizes.
    "model_type": "glm4_moe_lite",
    "architectures": ["Glm4MoeLiteForCausalLM"],
    "dtype": "bfloat16",
    "first_k_dense_replace": 1,  # vLLM reads these two.
    "topk_method": "noaux_tc",
}
SHAPES["llama-3-70b"] = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e5,
    "eos_token_id": 128001,
}


def _quantized(shape: str, method: str, **settings: Any) -> dict[str, Any]:
    return SHAPES[shape] | {"quantization_config": {"quant_method": method, **settings}}


_GPTQ: dict[str, Any] = {"bits": 4, "group_size": 128, "sym": True, "desc_act": False}
# Without this list, vLLM looks in the weights' files for what is quantised, and finds nothing.
_GPTQ["modules_in_block_to_quantize"] = ["self_attn", "mlp"]
_FP8: dict[str, Any] = {"activation_scheme": "dynamic", "weight_block_size": [128, 128]}
SHAPES |= {
    "qwen3-8b-fp8": _quantized("qwen3-8b", "fp8", **_FP8),
    "qwen3-8b-int4": _quantized("qwen3-8b", "gptq", **_GPTQ),
    "qwen3.5-35b-a3b-fp8": _quantized("qwen3.5-35b-a3b", "fp8", **_FP8),
    "qwen4-35b-a3b-fp8": _quantized("qwen4-35b-a3b", "fp8", **_FP8),
    "glm-4.7-flash-fp8": _quantized("glm-4.7-flash", "fp8", **_FP8),
    "gpt-oss-20b-mxfp4": _quantized("gpt-oss-20b", "mxfp4"),
    "gpt-oss-120b-mxfp4": _quantized("gpt-oss-20b", "mxfp4")
    | {"num_hidden_layers": 36, "num_local_experts": 128},
}


# For `--schema`. The list is too long to end, so each request makes its full count of tokens.
_RECORD = {
    "name": {"type": "string"},
    "city": {"type": "string"},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["engineer", "teacher", "nurse", "other"]},
    "active": {"type": "boolean"},
}
SCHEMA = {
    "type": "array",
    "minItems": 1000,
    "items": {
        "type": "object",
        "properties": _RECORD,
        "required": list(_RECORD),
        "additionalProperties": False,
    },
}


class BenchRequest(NamedTuple):
    """One request, in terms that every engine knows."""

    prompt: dict[str, Any]  # one of prompt, messages and prompt_token_ids
    params: dict[str, Any]  # fields of `SamplingParams`
    # Later turns. Each one's token ids follow the prompt and the output of the turn before.
    follow_ups: "tuple[BenchRequest, ...]" = ()

    @property
    def output_tokens(self) -> int:
        """The most that it can make."""
        own = int(self.params["max_tokens"] * self.params.get("n", 1))
        return own + sum(turn.output_tokens for turn in self.follow_ups)

    @property
    def has_images(self) -> bool:
        contents = (message.get("content") for message in self.prompt.get("messages", ()))
        parts = (part for content in contents if isinstance(content, list) for part in content)
        return any(part.get("type") == "image_url" for part in parts)

    def with_params(self, **changes: Any) -> "BenchRequest":
        follow_ups = tuple(turn.with_params(**changes) for turn in self.follow_ups)
        return BenchRequest(self.prompt, self.params | changes, follow_ups)


class Workload(NamedTuple):
    model: str  # one of `SHAPES`, or a name on the hub
    requests: int
    # The least and the most random tokens, after any shared prefix. None is GSM8K, as chat.
    prompt_tokens: tuple[int, int] | None
    output_tokens: tuple[int, int]
    prefixes: int = 0
    prefix_tokens: int = 0
    params: Mapping[str, Any] = _FIXED_LENGTH
    turns: int = 1
    page_question: str | None = None  # If set, each prompt is an image of a page, and this.

    def items(self, seed: int = 0) -> list[BenchRequest]:
        """The published figures depend on the order of these draws."""
        generator = random.Random(seed)
        first, *later = (self._turn(generator) for _ in range(self.turns))
        return [
            item._replace(follow_ups=tuple(turn[index] for turn in later))
            for index, item in enumerate(first)
        ]

    def _turn(self, generator: random.Random) -> list[BenchRequest]:
        return [
            BenchRequest(
                prompt, {**self.params, "max_tokens": generator.randint(*self.output_tokens)}
            )
            for prompt in self._prompts(generator)
        ]

    def _prompts(self, generator: random.Random) -> list[dict[str, Any]]:
        if self.page_question:
            urls = (page_url(generator.randrange(2**20)) for _ in range(self.requests))
            text = {"type": "text", "text": self.page_question}
            return [_chat([{"type": "image_url", "image_url": {"url": u}}, text]) for u in urls]
        if self.prompt_tokens is None:
            return [*map(_chat, itertools.islice(itertools.cycle(questions()), self.requests))]

        def tokens(length: int) -> list[int]:
            return [generator.randint(0, 10000) for _ in range(length)]

        shared = [tokens(self.prefix_tokens) for _ in range(self.prefixes)]
        prompts = []
        for _ in range(self.requests):
            prefix = generator.choice(shared) if shared else []
            own = tokens(generator.randint(*self.prompt_tokens))
            prompts.append({"prompt_token_ids": prefix + own})
        return prompts


def _chat(content: object) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": content}]}


_SAMPLED = {"n": 4, "temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.05}
_SAMPLED_STOPS = {"stop": ("Question:", "\n\n\n")}
_LABEL = _FIXED_LENGTH | {"temperature": 0.0, "logprobs": 5}
_REASON = _FIXED_LENGTH | {"n": 16, "top_p": 0.95, "top_k": 20}
_SCORE = _FIXED_LENGTH | {"temperature": 0.0, "prompt_logprobs": 1}  # as lm-eval asks of vLLM

WORKLOADS = {
    "sampled": Workload(SMOLLM2, 1319, None, (256, 256), params=_SAMPLED | _SAMPLED_STOPS),
    "label": Workload("qwen3-0.6b", 12000, (20, 60), (1, 4), 1, prefix_tokens=170, params=_LABEL),
    "long": Workload("qwen3-0.6b", 8, (10000, 30000), (64, 64)),
    "reason": Workload("qwen3-0.6b", 16, (100, 200), (512, 1536), params=_REASON),
    "score": Workload("qwen3-0.6b", 128, (1024, 1024), (1, 1), params=_SCORE),
    "fewshot": Workload("qwen3-0.6b", 2048, (32, 128), (16, 128), prefixes=16, prefix_tokens=2048),
    "chat": Workload("qwen3-0.6b", 256, (100, 1024), (100, 1024)),
    "turns": Workload("qwen3-0.6b", 1000, (20, 100), (16, 128), turns=4),
    "large": Workload("qwen3-8b", 256, (100, 512), (32, 128)),
    "write": Workload("qwen3-8b", 512, (300, 1500), (100, 400)),
    "rubric": Workload("qwen3-8b", 512, (200, 900), (2, 2), prefixes=1, prefix_tokens=400),
    "decode": Workload("qwen3-8b", 4, (16, 16), (384, 384)),
    "pages": Workload(
        DOCLING, 500, None, (256, 768), page_question="Convert this page to docling."
    ),
    "cpu": Workload(SMOLLM2, 16, (16, 256), (16, 128)),
}
