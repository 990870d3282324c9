"""The keywords and imports of the Python API. One that only vLLM has is refused with a remedy."""

import difflib
import functools
import inspect
from collections.abc import Callable, Collection, Iterable
from typing import Any, ParamSpec, TypeVar

from batchgen.protocol.errors import UsageError
from batchgen.protocol.schema import Field

P = ParamSpec("P")
T = TypeVar("T")

_REMEDIES = {
    # LLM
    "data_parallel_size": "use `batchgen run --data-parallel-size`",
    "pipeline_parallel_size enable_expert_parallel distributed_executor_backend "
    "disable_custom_all_reduce": "leave it out: only `tensor_parallel_size` splits a model",
    "quantization": "leave it out, since the checkpoint's config says how it is quantised",
    "calculate_kv_scales": "leave it out: an FP8 cache has the checkpoint's scales, or else 1",
    "enable_lora max_loras max_lora_rank max_cpu_loras lora_dtype lora_request": (
        "use LLM(lora={name: path}), and SamplingParams(lora=name)"
    ),
    "download_dir": "set the environment variable HF_HUB_CACHE",
    "hf_token": "set the environment variable HF_TOKEN",
    "hf_overrides rope_scaling rope_theta": "edit config.json in a copy of the model's folder",
    "tokenizer_mode tokenizer_revision skip_tokenizer_init": "use `tokenizer` to name another",
    "override_generation_config": "set those values in SamplingParams",
    "kv_cache_memory_bytes num_gpu_blocks_override block_size": "use `kv_cache_tokens`",
    "swap_space": "leave it out, since the cache is never moved to the host's memory",
    "compilation_config max_seq_len_to_capture": "use `enforce_eager` to turn graphs off",
    "enable_chunked_prefill async_scheduling": "leave it out, since it is always on",
    "max_logprobs": "leave it out: `logprobs` may be up to 100",
    "logprobs_mode": "leave it out: logprobs are those of the raw distribution",
    "disable_log_stats use_tqdm_on_load": "set the level of the logger named batchgen",
    "task runner pooler_config": "use `convert` and `pooling`, or leave it to the model's files",
    "model_impl": "leave it out: transformers' code runs the models that our decoder does not",
    "mm_processor_kwargs": "give it to LLM, for all its requests",
    "limit_mm_per_prompt": "leave it out: a prompt may have as many images as fit its context",
    "chat_template_content_format": "leave it out, since the template's own form is used",
    "speculative_config": "use `draft_model`, `speculate` or SamplingParams(prediction=...)",
    "guided_decoding_backend structured_outputs_config": "leave it out, since there is one backend",
    # LLM's methods
    "prompt_token_ids": 'give each prompt as {"prompt_token_ids": [...]}',
    "priority": "leave it out, since batchgen plans the order of the work",
    "truncate_prompt_tokens tokenization_kwargs": 'use LLM(truncate="left") and `max_model_len`',
    # SamplingParams
    "guided_decoding guided_options_request": "use SamplingParams(structured_outputs={...})",
    "best_of use_beam_search length_penalty early_stopping": (
        "use `n` with `logprobs=0`, and choose by `cumulative_logprob`"
    ),
    "logits_processors": "use `logit_bias`, `bad_words` or `structured_outputs`",
    "logprob_token_ids": "use `score_choices`",
    "detokenize spaces_between_special_tokens output_kind flat_logprobs": (
        "leave it out: an output has its whole `text`, and its `token_ids`"
    ),
}
_REMEDY = {name: remedy for names, remedy in _REMEDIES.items() for name in names.split()}
_ARGUMENTS = "parse your flags with argparse, and pass their values to LLM(model, ...)"
_IMPORT_REMEDIES = {
    **dict.fromkeys(("EngineArgs", "FlexibleArgumentParser", "utils"), _ARGUMENTS),
    **dict.fromkeys(
        ("distributed", "cleanup_dist_env_and_memory"),
        "in place of cleanup_dist_env_and_memory(), write `del llm` and then `gc.collect()`",
    ),
    **dict.fromkeys(("outputs", "RequestOutput"), "write `from batchgen import Result`"),
    **dict.fromkeys(
        ("sampling_params", "GuidedDecodingParams"),
        "write `from batchgen import SamplingParams, StructuredOutputsParams`, and "
        "SamplingParams(structured_outputs=StructuredOutputsParams(...))",
    ),
    **dict.fromkeys(("lora", "LoRARequest"), _REMEDY["lora_request"]),
}


class MissingModuleAdvice:
    """Last in `sys.meta_path`, it is asked only for modules that do not exist."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        package, _, rest = name.partition(".")
        if package == "batchgen" and rest in _IMPORT_REMEDIES:
            raise ImportError(f"batchgen does not have vLLM's {rest}: {_IMPORT_REMEDIES[rest]}")


def unknown_argument(owner: str, name: str, known: Collection[str]) -> UsageError:
    if name in _REMEDY:
        return UsageError(f"{owner} does not have vLLM's {name}: {_REMEDY[name]}")
    close = difflib.get_close_matches(name, known, 1, 0.8)
    remedy = f"did you mean {close[0]}?" if close else f"it takes {', '.join(known)}"
    return UsageError(f"{owner} does not have {name}: {remedy}")


def set_keywords(method: Any, fields: Iterable[Field]) -> None:
    """Makes the signature of `method` list `fields` in place of its `**` parameter."""
    signature = inspect.signature(method)
    *own, _ = signature.parameters.values()
    keywords = [field.keyword(field.type) for field in fields]
    method.__signature__ = signature.replace(parameters=own + keywords)


def takes_keywords(fields: Iterable[Field] = ()) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Decorates a method to refuse unknown keywords. Its `**` parameter, if any, takes `fields`."""

    def decorate(method: Callable[P, T]) -> Callable[P, T]:
        if fields:
            set_keywords(method, fields)
        known = list(inspect.signature(method).parameters)[1:]
        owner = method.__qualname__.removesuffix(".__init__")

        @functools.wraps(method)
        def checked(*args: P.args, **kwargs: P.kwargs) -> T:
            for name in kwargs:
                if name not in known:
                    raise unknown_argument(owner, name, known)
            return method(*args, **kwargs)

        return checked

    return decorate
