"""Between a user's request and the engine's samples, in both directions."""

import contextlib
import hashlib
import json
import logging
from array import array
from typing import Any, NamedTuple, cast

import numpy as np

from batchgen.config import UNNAMED
from batchgen.engine.sample import Policy, Sample
from batchgen.engine.setup import Setup
from batchgen.errors import BatchgenError, RequestError, shown
from batchgen.models import defaults
from batchgen.params import MOST_SAMPLES, SamplingParams, given
from batchgen.request import Chat, Failure, Output, Prompt, Request, Result, Several, Usage
from batchgen.text.stops import StopStrings
from batchgen.text.tokenizer import Tokenizer, load_pretrained, read_template
from batchgen.text.truncation import frame_of, truncated

log = logging.getLogger("batchgen")

_LAST_RESORT = SamplingParams(
    max_tokens=256,
    min_tokens=0,
    temperature=0,
    top_p=1,
    top_k=0,
    min_p=0,
    n=1,
    repetition_penalty=1,
    frequency_penalty=0,
    presence_penalty=0,
    logit_bias={},
    stop=[],
    stop_token_ids=[],
    ignore_eos=False,
    return_token_ids=False,
)
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")


class Task(NamedTuple):
    prompt: "array[int]"
    policy: Policy
    seeds: list[int]
    stops: StopStrings | None  # None without a tokenizer
    returns_token_ids: bool
    truncated_tokens: int


class Translator:
    def __init__(self, setup: Setup, flags: SamplingParams) -> None:
        """A value comes from the request, else `flags`, else the model, else a fallback."""
        options, outline = setup.options, setup.outline
        self.tokenizer = tokenizer = _tokenizer(setup)
        self.vocabulary = (
            min(outline.vocabulary, tokenizer.size) if tokenizer else outline.vocabulary
        )
        self._embeddings, self._context, self._options = outline.vocabulary, setup.context, options

        config = defaults.read_generation_config(setup.files)
        ends = config.get("eos_token_id", outline.end_tokens), tokenizer and tokenizer.end_token
        self._ends = frozenset(t for t in defaults.end_tokens(*ends) if 0 <= t < self.vocabulary)
        model = defaults.model_defaults(config if options.generation_config == "auto" else {})
        self._model_defaults, self._flags, self._warned = given(model), given(flags), False

    def effective_defaults(self) -> dict[str, Any]:
        return given(_LAST_RESORT) | self._model_defaults | self._flags

    def require_chat(self) -> None:
        if not (self.tokenizer and self.tokenizer.can_chat):
            raise BatchgenError(f"{self._options.model} has no chat template: give --chat-template")

    def tasks(self, request: Request) -> list[Task]:
        """One for each of its prompts. Raises `RequestError` if the request cannot run."""
        if isinstance(request.prompt, RequestError):
            raise request.prompt
        if request.endpoint and not self.tokenizer:
            raise _needs_tokenizer("an OpenAI result")
        values = self._values(request)
        prompts = (
            request.prompt.prompts if isinstance(request.prompt, Several) else [request.prompt]
        )
        if len(prompts) * values["n"] > MOST_SAMPLES:
            raise RequestError(f"a request may have {MOST_SAMPLES:,} outputs, over all its prompts")
        return [self._task(request, prompt, index, values) for index, prompt in enumerate(prompts)]

    def _values(self, request: Request) -> dict[str, Any]:
        chosen = self._flags | given(request.params)
        fallback = given(request.fallback) if request.fallback else {}
        values = given(_LAST_RESORT) | fallback | self._model_defaults | chosen
        self._warn_if_greedy(chosen, values)
        if "max_tokens" not in chosen:
            values["max_tokens"] = max(values["max_tokens"], values["min_tokens"])
        if values["min_tokens"] > values["max_tokens"]:
            raise RequestError(
                "min_tokens is {min_tokens}, over max_tokens {max_tokens}".format(**values)
            )
        for name in ("logit_bias", "stop_token_ids"):
            _checked_ids(name, tuple(values[name]), self.vocabulary)
        return values | {"adapter": self._adapter(values.get("lora"))}

    def _adapter(self, name: str | None) -> int:
        names = list(self._options.lora)
        if (name or UNNAMED) in names:
            return 1 + names.index(name or UNNAMED)
        if name is None:
            return 0
        known = ", ".join(shown(other) for other in names if other != UNNAMED)
        remedy = f"the adapters are {known}" if known else "give it with --lora NAME=PATH"
        raise RequestError(f"no adapter is named {shown(name)}: {remedy}", "unknown_adapter")

    def _task(self, request: Request, text: Prompt, number: int, values: dict[str, Any]) -> Task:
        prompt, cut = self._prompt_tokens(text, values["max_tokens"])
        ends = set(values["stop_token_ids"]) | (frozenset() if values["ignore_eos"] else self._ends)
        stops, strings = None, []
        if self.tokenizer:
            special = self.tokenizer.special  # These never show in the text, so match their ids.
            ends |= {special[s] for s in values["stop"] if special.get(s, 2**31) < self.vocabulary}
            strings = [string for string in values["stop"] if string not in special]
            if hidden := [token for string in strings for token in special if token in string]:
                message = f"a stop string can be the special token {hidden[0]}, but not contain it"
                raise RequestError(message, "unsupported")
            stops = StopStrings(self.tokenizer, strings, len(prompt), values["min_tokens"])
        elif values["stop"]:
            raise _needs_tokenizer("stop")

        values = values | {
            "max_tokens": min(values["max_tokens"], self._context - len(prompt)),
            "end_tokens": frozenset(ends),
            "completes_stop": stops.completed_by_last if stops and strings else None,
        }
        policy = Policy(*(values[name] for name in Policy._fields))
        indices = range(number * values["n"], (number + 1) * values["n"])
        seeds = [self._sample_seed(request, index) for index in indices]
        return Task(prompt, policy, seeds, stops, values["return_token_ids"], cut)

    def _warn_if_greedy(self, chosen: dict[str, Any], values: dict[str, Any]) -> None:
        if self._warned or values["temperature"] or "temperature" in chosen:
            return
        for name in ("n", "top_p", "top_k", "min_p"):
            if chosen.get(name, -1) not in (-1, getattr(_LAST_RESORT, name)):
                self._warned = True
                log.warning("%s is set but temperature is not, so decoding is greedy.", name)
                return

    def _prompt_tokens(self, prompt: Prompt, max_tokens: int) -> "tuple[array[int], int]":
        """The tokens, and how many more were cut off."""
        context, side, frame = self._context, self._options.truncate, (0, 0)
        if isinstance(prompt, str | Chat):
            if self.tokenizer is None:
                raise _needs_tokenizer("a text prompt")
            tokens = tuple(self.tokenizer.encode(prompt, give_up_past=None if side else context))
            if side and len(tokens) >= context:
                frame = frame_of(self.tokenizer, prompt)
        else:
            tokens = cast(tuple[int, ...], prompt)
        if not tokens:
            raise RequestError("the prompt has no tokens", "empty_prompt")
        ids = _checked_ids("the prompt", tokens, self._embeddings)
        if len(tokens) < context:
            return ids, 0
        if not side:
            raise RequestError(
                f"the prompt has {len(tokens):,} tokens, which leaves no room for an output in a "
                f"context of {context:,}: shorten it, or pass --truncate",
                "prompt_too_long",
            )
        length = context - min(max_tokens, context // 2)
        return truncated(ids, length, side, frame), len(tokens) - length

    def _sample_seed(self, request: Request, index: int) -> int:
        own = request.params.seed
        source = [self._options.seed, str(request.id), request.occurrence] if own is None else [own]
        digest = hashlib.blake2b(json.dumps([*source, index]).encode(), digest_size=8).digest()
        return int.from_bytes(digest, "little", signed=True)


def result_of(request: Request, work: list[tuple[Task, list[Sample]]]) -> Result:
    outputs, made = [], 0
    for task, sample in ((task, sample) for task, samples in work for sample in samples):
        if sample.outcome is None or isinstance(sample.outcome, RequestError):
            return failure_of(request, sample.outcome or RequestError("unfinished", "cancelled"))
        tokens = sample.tokens.tolist()
        shown = tokens[:-1] if tokens[-1] in task.policy.end_tokens else tokens
        wanted = task.returns_token_ids or task.stops is None
        output = Output(
            text=task.stops.text(shown)[0] if task.stops else None,
            finish_reason=sample.outcome,
            token_ids=tokens[len(task.prompt) :] if wanted else None,
        )
        outputs.append(output)
        made += len(tokens) - len(task.prompt)
    tasks = [task for task, _ in work]
    usage = Usage(
        prompt_tokens=sum(len(task.prompt) for task in tasks),
        completion_tokens=made,
        truncated_tokens=sum(task.truncated_tokens for task in tasks),
    )
    prompt = list(tasks[0].prompt) if tasks[0].returns_token_ids else None
    return Result(
        id=request.id,
        outputs=outputs,
        usage=usage,
        prompt_token_ids=prompt,
        metadata=request.metadata,
    )


def failure_of(request: Request, error: RequestError) -> Result:
    failure = Failure(code=error.code, message=str(error), line=request.line)
    return Result(id=request.id, error=failure, metadata=request.metadata)


def _tokenizer(setup: Setup) -> Tokenizer | None:
    options = setup.options
    template = read_template(options.chat_template) if options.chat_template else None
    if options.tokenizer:
        inner = load_pretrained(options.tokenizer, None, options.trust_remote_code)
    elif any(setup.files.find(name) for name in _TOKENIZER_FILES):
        inner = load_pretrained(options.model, options.revision, options.trust_remote_code)
    elif options.load_format == "dummy":
        return None
    else:
        raise BatchgenError(f"{options.model} has no tokenizer files: name others with --tokenizer")
    return Tokenizer(inner, template, options.chat_template_kwargs)


def _checked_ids(name: str, tokens: tuple[int, ...], size: int) -> "array[int]":
    with contextlib.suppress(OverflowError):
        ids = array("i", tokens)
        if not ids or np.frombuffer(ids, np.uint32).max() < size:  # A negative id reads as huge.
            return ids
    wrong = next(token for token in tokens if not 0 <= token < size)
    message = f"{name} has token id {wrong}, and ids run from 0 to {size - 1}"
    raise RequestError(message, "invalid_token_id")


def _needs_tokenizer(what: str) -> RequestError:
    return RequestError(f"{what} needs a tokenizer: name one with --tokenizer", "unsupported")
