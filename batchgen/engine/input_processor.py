"""The input processor: from a user's request to the sequences that the engine runs.

`{"prompt": "Hi", "n": 2}` becomes one `SequenceGroup`: the tokens of "Hi", sampling metadata with
every default filled in, and two seeds. A request with a list of prompts has a group for each.
"""

import functools
import hashlib
import json
import math
from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

from batchgen.data import constraints
from batchgen.data.errors import BatchgenError, RequestError, UsageError, shown
from batchgen.data.options import UNNAMED
from batchgen.data.prompt import Chat, Prompt, Several
from batchgen.data.request import UNLIMITED, Draft, Request, needs_temperature
from batchgen.data.sampling_params import MOST_SAMPLES, SamplingParams, given, refuse_clashes
from batchgen.engine.choices import ChoiceTree, choice_tree
from batchgen.engine.draft_encoder import DraftEncoder
from batchgen.engine.reply_planner import ReplyPlanner
from batchgen.engine.request_size import expected_logprobs, require_bounded
from batchgen.engine.setup import Setup
from batchgen.engine.tokenizer_loader import load_tokenizer
from batchgen.models import generation_config
from batchgen.runner.sequence import SamplingMetadata
from batchgen.text.prompts import PromptEncoder, checked_ids, needs_tokenizer
from batchgen.text.replies import ReplyParser
from batchgen.text.stops import StopFilter, StopStrings

_LAST_RESORT = given(
    SamplingParams(
        max_tokens=256,  # for a raw prompt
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
)
_PASSED_ON = (  # the values that reach the sampler as they are
    *("temperature", "min_p", "top_k", "top_p", "min_tokens", "logit_bias", "adapter"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty"),
)
_NO_SPELLINGS: dict[int, str] = {}


class SequenceGroup(NamedTuple):
    prompt: "array[int]"
    sampling: SamplingMetadata
    seeds: list[int]
    stops: StopStrings | None  # None without a tokenizer
    stop_reasons: dict[int, str | int]  # for each token that stops it, as the request named it
    parser: ReplyParser | None  # None if the output is all text
    returns_token_ids: bool
    truncated_tokens: int
    continuation: int  # how many of the prompt's last tokens are a continuation to score
    prompt_logprobs: int | None
    echo: str | None  # what each output begins with
    spell: Callable[[int], str | None]
    prompt_text: str | None  # if the result is to have it
    choices: ChoiceTree | None  # If set, its branches are the sequences, and `seeds` are unused.
    drafts: "tuple[array[int], ...]"  # guesses at its outputs. Further outputs get the last.

    @property
    def sequence_count(self) -> int:
        return len(self.choices.branches if self.choices else self.seeds)

    @property
    def expected_logprobs(self) -> int:
        return expected_logprobs(self.sampling, len(self.prompt), len(self.seeds))


class InputProcessor:
    def __init__(self, setup: Setup, flags: SamplingParams) -> None:
        """A value comes from the request, else `flags`, else the model, else a fallback."""
        options, model_config = setup.options, setup.model_config
        self.tokenizer = tokenizer = load_tokenizer(setup)
        self.vocabulary = (
            min(model_config.vocab_size, tokenizer.size) if tokenizer else model_config.vocab_size
        )
        self._encoder = PromptEncoder(
            tokenizer, model_config.vocab_size, setup.context, options.truncate
        )
        self._drafts = DraftEncoder(tokenizer, model_config.vocab_size, setup.context)
        self._options = options

        config = generation_config.read_generation_config(setup.files)
        ends = (
            config.get("eos_token_id", model_config.eos_token_id),
            tokenizer and tokenizer.end_token,
        )
        self._ends = frozenset(
            t for t in generation_config.end_tokens(*ends) if 0 <= t < self.vocabulary
        )
        if not options.defaults.whole_generation_config:
            config = generation_config.basic_fields(config)
        model = generation_config.model_defaults(
            config if options.generation_config == "auto" else {}
        )
        self._model_defaults, self._flags = given(model.params), given(flags)
        self._bans = {t: -math.inf for t in model.banned_tokens if 0 <= t < self.vocabulary}
        self._stop_filter = functools.lru_cache(maxsize=64)(self._make_stop_filter)
        self._stop_reasons = functools.lru_cache(maxsize=64)(self._make_stop_reasons)
        self._replies = ReplyPlanner(tokenizer, options, self._ends)
        try:  # A grammar that every line would fail on is the command's fault.
            self._replies.check(self.effective_defaults())
        except RequestError as error:
            raise UsageError(str(error)) from None

    def effective_defaults(self) -> dict[str, Any]:
        return _LAST_RESORT | self._model_defaults | self._flags

    def model_defaults(self) -> SamplingParams:
        return SamplingParams(**self._model_defaults)

    def require_chat(self) -> None:
        if not (self.tokenizer and self.tokenizer.chat.exists):
            raise BatchgenError(f"{self._options.model} has no chat template: give --chat-template")
        self.tokenizer.chat.require_cue()

    def prefetch(self, requests: list[Request]) -> None:
        """Tokenise the text of requests that are about to be processed, all in one call."""
        if self.tokenizer and "score_continuation" not in self._flags:
            prompts = [r.prompt for r in requests if r.params.score_continuation is None]
            self.tokenizer.prefetch([p for p in prompts if isinstance(p, str | Chat)])

    def process(self, request: Request) -> list[SequenceGroup]:
        """One for each of its prompts. Raises `RequestError` if the request cannot run."""
        if isinstance(request.prompt, RequestError):
            raise request.prompt.detached()
        if request.endpoint and not self.tokenizer:
            raise needs_tokenizer("an OpenAI result")
        values = self._values(request)
        prompts = (
            request.prompt.prompts if isinstance(request.prompt, Several) else [request.prompt]
        )
        if len(prompts) * values["n"] > MOST_SAMPLES:
            raise RequestError(f"a request may have {MOST_SAMPLES:,} outputs, over all its prompts")
        groups = [self._group(request, prompt, i, values) for i, prompt in enumerate(prompts)]
        require_bounded(
            logprobs=sum(group.expected_logprobs for group in groups),
            tokens=sum(len(group.prompt) * group.sequence_count for group in groups),
        )
        return groups

    def _values(self, request: Request) -> dict[str, Any]:
        own, declined = given(request.params), request.declined
        if (own.keys() | declined) & set(constraints.FIELDS):  # Either field overrides both flags.
            declined |= set(constraints.FIELDS)
        if "score_continuation" in own:
            declined |= {"score_choices"}
        chosen = {name: value for name, value in self._flags.items() if name not in declined} | own
        fallback = given(request.fallback) if request.fallback else {}
        if not request.fallback and isinstance(request.prompt, Chat):
            fallback = {"max_tokens": self._options.defaults.chat_max_tokens or UNLIMITED}
        values = fallback | self._model_defaults | chosen
        if self._options.defaults.needs_temperature and (name := needs_temperature(values)):
            raise RequestError(
                f"{name} has no effect without a temperature, since the default is greedy: set "
                "temperature, such as 0.7"
            )
        values = _LAST_RESORT | values
        if "max_tokens" not in chosen:
            values["max_tokens"] = max(values["max_tokens"], values["min_tokens"])
        if "score_choices" in values:
            if request.endpoint:
                raise RequestError("an OpenAI result has no place for --choice", "unsupported")
            refuse_clashes(values)
        if "score_continuation" in values or "score_choices" in values:
            values |= _LAST_RESORT | {
                "max_tokens": 0,
                "return_token_ids": values["return_token_ids"],
            }
        elif not values["max_tokens"] and not (request.endpoint or "prompt_logprobs" in values):
            raise RequestError("max_tokens must be at least 1, unless prompt_logprobs is set")
        if values["min_tokens"] > values["max_tokens"]:
            raise RequestError(
                "min_tokens is {min_tokens}, over max_tokens {max_tokens}".format(**values)
            )
        for name in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
            if values.get(name):
                checked_ids(name, tuple(values[name]), self.vocabulary)
        for name in values.keys() & ("logprobs", "prompt_logprobs"):
            values[name] = min(values[name], self._encoder.embeddings)
        values["logit_bias"] = values["logit_bias"] | self._bans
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

    def _group(
        self, request: Request, prompt: Prompt, number: int, values: dict[str, Any]
    ) -> SequenceGroup:
        """The group of a request's `number`th prompt."""
        if continuation := values.get("score_continuation"):
            encoded = self._encoder.for_scoring(prompt, continuation)
        elif "score_choices" in values:
            encoded = self._encoder.for_choices(
                prompt, values["score_choices"], self._replies.answer_lead
            )
        else:
            encoded = self._encoder.for_generating(prompt, values["max_tokens"])
        tokens, n = encoded.tokens, values["n"]
        plan = self._replies.plan(prompt, tokens, values, request.endpoint)
        stop_filter = self._stop_filter(
            values["stop"],
            values["stop_token_ids"] + plan.end_tokens,
            values["ignore_eos"],
            values.get("skip_special_tokens", True),
        )
        allowed, stops = values.get("allowed_token_ids"), None
        if allowed and values["min_tokens"] and stop_filter.end_tokens.issuperset(allowed):
            raise RequestError("allowed_token_ids has only end tokens, which min_tokens forbids")
        if allowed and self._bans.keys() >= set(allowed):
            raise RequestError("allowed_token_ids has only tokens that the model's config bans")
        if self.tokenizer:
            include = values.get("include_stop_str_in_output", False)
            stops = StopStrings(
                self.tokenizer,
                stop_filter,
                len(tokens),
                values["min_tokens"],
                include,
                plan.answer_start,
            )

        # OpenAI has no prompt_logprobs. There, the logprobs of an echoed prompt take their place.
        prompt_logprobs = None if request.endpoint else values.get("prompt_logprobs")
        top = values.get("logprobs") if request.echo else prompt_logprobs
        scored_from = None if top is None else 1
        if encoded.continuation:
            scored_from = scored_from or len(tokens) - encoded.continuation
            top = top or 1  # The likeliest token tells whether the continuation is greedy.

        sampling = SamplingMetadata(
            **{name: values[name] for name in _PASSED_ON},
            max_tokens=max(0, min(values["max_tokens"], self._encoder.context - len(tokens))),
            ends_loops=values["max_tokens"] == UNLIMITED and self._options.defaults.ends_loops,
            allowed_token_ids=allowed,
            grammar=plan.grammar,
            stop_filter=stop_filter,
            completes_stop=stops.completed_by_last if stops and stop_filter.strings else None,
            logprobs=values.get("logprobs") if values["max_tokens"] or request.echo else None,
            scored_from=scored_from,
            prompt_logprobs=top or 0,
        )
        echo = self._echo(prompt, tokens, encoded.cut) if request.echo else None
        drafts = _drafts_for(request, number) if sampling.max_tokens else ()
        indices = range(number * n, (number + 1) * n)
        return SequenceGroup(
            prompt=tokens,
            sampling=sampling,
            seeds=[self._seed(request, i) if sampling.temperature else 0 for i in indices],
            stops=stops,
            stop_reasons=self._stop_reasons(
                values["stop"], values["stop_token_ids"], values["ignore_eos"]
            ),
            parser=plan.parser,
            returns_token_ids=values["return_token_ids"],
            truncated_tokens=encoded.cut,
            continuation=encoded.continuation,
            prompt_logprobs=prompt_logprobs,
            echo=echo,
            spell=self.tokenizer.spell if self.tokenizer else _NO_SPELLINGS.get,
            prompt_text=encoded.text if request.returns_prompt else None,
            choices=choice_tree(values["score_choices"], encoded.choices)
            if encoded.choices
            else None,
            drafts=self._drafts.encode(drafts[:n], plan.parser, echo) if drafts else (),
        )

    def _make_stop_filter(
        self,
        stop: tuple[str, ...],
        stop_token_ids: tuple[int, ...],
        ignore_eos: bool,
        skip_special_tokens: bool,
    ) -> StopFilter:
        """The end tokens, and the stop strings that must be looked for in the text."""
        ends = frozenset(stop_token_ids) | (set() if ignore_eos else self._ends)
        if stop and not self.tokenizer:
            raise needs_tokenizer("stop")
        special = self.tokenizer.special if self.tokenizer else {}
        ends |= {special[s] for s in stop if special.get(s, 2**31) < self.vocabulary}
        strings = [string for string in stop if string not in special]
        return StopFilter(self.tokenizer, ends, strings, skip_special_tokens)

    def _make_stop_reasons(
        self, stop: tuple[str, ...], stop_token_ids: tuple[int, ...], ignore_eos: bool
    ) -> dict[int, str | int]:
        """As in vLLM, the model's own end tokens have none, unless they were to be ignored."""
        special = self.tokenizer.special if self.tokenizer else {}
        named: dict[int, str | int] = {special[s]: s for s in stop if s in special}
        named |= {token: token for token in stop_token_ids}
        return {t: name for t, name in named.items() if ignore_eos or t not in self._ends}

    def _echo(self, text: Prompt, prompt: "array[int]", cut: int) -> str | None:
        if isinstance(text, str) and not cut:
            return text
        return self.tokenizer.continuation(prompt, 0, len(prompt)) if self.tokenizer else None

    def _seed(self, request: Request, index: int) -> int:
        own = request.params.seed
        source = [self._options.seed, str(request.id), request.occurrence] if own is None else [own]
        digest = hashlib.blake2b(json.dumps([*source, index]).encode(), digest_size=8).digest()
        return int.from_bytes(digest, "little", signed=True)


def _drafts_for(request: Request, number: int) -> tuple[Draft, ...]:
    """Those of its `number`th prompt. The run that made them may have had another `n`."""
    prediction: Any = request.params.prediction  # Its check has made it text or token ids.
    if prediction:
        return (Draft(prediction) if isinstance(prediction, str) else Draft(token_ids=prediction),)
    prompts = len(request.prompt.prompts) if isinstance(request.prompt, Several) else 1
    each = len(request.drafts) // prompts
    return request.drafts[number * each : (number + 1) * each]
