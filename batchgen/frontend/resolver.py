"""Fills in a request's sampling parameters, and checks them against the model.

A value comes from the request, else a flag, else the model's generation_config.json, else a
default. Requests that ask for the same share one `ResolvedParams`, which is made once for a block.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from batchgen.frontend.prompts.encoder import checked_ids, needs_tokenizer
from batchgen.frontend.replies.planner import ReplyPlan
from batchgen.frontend.tokenizer import Tokenizer
from batchgen.models.generation_config import ModelDefaults
from batchgen.protocol import constraints
from batchgen.protocol.core import MAX_BAD_WORD_TOKENS, SamplingSettings, StopRule, Task
from batchgen.protocol.defaults import Defaults
from batchgen.protocol.errors import RequestError, shown
from batchgen.protocol.options import UNNAMED, Options
from batchgen.protocol.prompt import Chat
from batchgen.protocol.request import UNLIMITED, Request
from batchgen.protocol.sampling_params import (
    SamplingParams,
    given,
    needs_temperature,
    refuse_clashes,
)

_RAW_MAX_TOKENS = 256  # the default for a prompt that is not a conversation
_DEFAULTS = given(
    SamplingParams(
        max_tokens=_RAW_MAX_TOKENS,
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
_PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")


def merged_values(
    request: Request, flags: Mapping[str, Any], model: Mapping[str, Any], defaults: Defaults
) -> dict[str, Any]:
    """The sampling values that the request, the flags or the model set, and `max_tokens`."""
    own, declined = given(request.params), request.declined
    if (own.keys() | declined) & set(constraints.FIELDS):  # Either field overrides both flags.
        declined |= set(constraints.FIELDS)
    if "score_continuation" in own:
        declined |= {"score_choices"}
    chosen = {name: value for name, value in flags.items() if name not in declined} | own

    is_chat = isinstance(request.prompt, Chat)
    limit = (defaults.chat_max_tokens or UNLIMITED) if is_chat else _RAW_MAX_TOKENS
    fallback = given(request.api.defaults) if request.api and request.api.defaults else {}
    values = {"max_tokens": limit, **fallback, **model, **chosen}
    if "max_tokens" not in chosen:
        values["max_tokens"] = max(values["max_tokens"], values.get("min_tokens", 0))
    return values


@dataclass(kw_only=True, eq=False)
class ResolvedParams:
    values: dict[str, Any]  # by the names of `SamplingParams`, and `bad_word_ids`
    task: Task
    adapter: int
    stop: StopRule
    stop_reasons: dict[int, str | int]  # for each end token, as the request named it
    _settings: dict[object, SamplingSettings] = field(default_factory=dict)

    def settings(self, plan: ReplyPlan) -> SamplingSettings:
        """For the sampler. A prompt's plan adds a grammar and ways to stop."""
        key = plan.grammar, plan.end_tokens, plan.stops_after
        if key not in self._settings:
            self._settings[key] = self._make_settings(plan)
        return self._settings[key]

    def _make_settings(self, plan: ReplyPlan) -> SamplingSettings:
        values, ends = self.values, self.stop.end_tokens.union(plan.end_tokens)
        allowed = values.get("allowed_token_ids")
        if allowed and values["min_tokens"] and ends.issuperset(allowed):
            raise RequestError("allowed_token_ids has only end tokens, which min_tokens forbids")
        repetition, frequency, presence = (values[name] for name in _PENALTIES)
        return SamplingSettings(
            stop=self.stop._replace(end_tokens=ends, after=plan.stops_after),
            min_tokens=values["min_tokens"],
            temperature=values["temperature"],
            min_p=values["min_p"],
            top_k=values["top_k"],
            top_p=values["top_p"],
            penalties=(repetition, frequency, presence),
            logit_bias=values["logit_bias"],
            allowed_token_ids=allowed,
            bad_words=values["bad_word_ids"],
            grammar=plan.grammar,
            logprobs=values.get("logprobs") if self.task is Task.GENERATE else None,
        )


class ParamsResolver:
    """`vocabulary` is how many tokens may be drawn, and `logits` how many the model scores."""

    def __init__(
        self,
        options: Options,
        flags: SamplingParams,
        model: ModelDefaults,
        tokenizer: Tokenizer | None,
        end_tokens: frozenset[int],
        vocabulary: int,
        logits: int,
        pools: bool = False,
    ) -> None:
        self._pools = pools
        self._options, self._flags, self.model_defaults = options, given(flags), given(model.params)
        self._tokenizer, self._ends = tokenizer, end_tokens
        self._vocabulary, self._logits = vocabulary, logits
        self._model_bad_words = model.bad_words

    def defaults(self) -> dict[str, Any]:
        """The values of a raw prompt that sets none."""
        return _DEFAULTS | self.model_defaults | self._flags

    def resolve_all(self, requests: list[Request]) -> list[ResolvedParams | RequestError]:
        by_identity: dict[object, ResolvedParams | RequestError] = {}
        by_value: dict[object, ResolvedParams | RequestError] = {}
        found = []
        for request in requests:
            kind = request.api, request.declined, isinstance(request.prompt, Chat)
            identity = id(request.params), kind
            if identity not in by_identity:
                # The seed and the prediction are read from each request itself.
                own = given(request.params) | {"seed": None, "prediction": None}
                value = repr(own), kind
                if value not in by_value:
                    by_value[value] = self._resolve_or_fail(request)
                by_identity[identity] = by_value[value]
            found.append(by_identity[identity])
        return found

    def _resolve_or_fail(self, request: Request) -> ResolvedParams | RequestError:
        try:
            values = self._checked(self._merged(request), request)
            return ResolvedParams(
                values=values,
                task=Task.GENERATE if values["max_tokens"] else Task.SCORE,
                adapter=self._adapter(values.get("lora")),
                stop=self._stop_rule(values),
                stop_reasons=self._stop_reasons(values),
            )
        except RequestError as error:
            return error.detached()

    def _merged(self, request: Request) -> dict[str, Any]:
        defaults = self._options.defaults
        values = merged_values(request, self._flags, self.model_defaults, defaults)
        if defaults.needs_temperature and (name := needs_temperature(values)):
            raise RequestError(
                f"{name} has no effect without a temperature, since the default is greedy: set "
                "temperature, such as 0.7"
            )
        return _DEFAULTS | values

    def _checked(self, values: dict[str, Any], request: Request) -> dict[str, Any]:
        if request.api and request.api.gives != "text" and not self._pools:
            raise RequestError(
                f"{request.api.name} needs a model that embeds or classifies, and this one "
                "generates. To embed with it, pass --convert embed.",
                "unsupported",
            )
        if request.api and not self._tokenizer:
            raise needs_tokenizer("an OpenAI result")
        if "score_choices" in values:
            if request.api:
                raise RequestError("an OpenAI result has no place for --choice", "unsupported")
            refuse_clashes(values)
        if "score_continuation" in values or "score_choices" in values:
            values |= _DEFAULTS | {"max_tokens": 0, "return_token_ids": values["return_token_ids"]}
        elif not values["max_tokens"] and not (request.api or "prompt_logprobs" in values):
            raise RequestError("max_tokens must be at least 1, unless prompt_logprobs is set")
        if request.api:  # OpenAI has no such field. An echoed prompt gets `logprobs`.
            values.pop("prompt_logprobs", None)
        if values["min_tokens"] > values["max_tokens"]:
            raise RequestError(
                "min_tokens is {min_tokens}, over max_tokens {max_tokens}".format(**values)
            )
        for name in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
            if values.get(name):
                checked_ids(name, tuple(values[name]), self._vocabulary)
        words = self._bad_words(values.get("bad_words", ()))
        bans = {word[0]: -math.inf for word in words if len(word) == 1}
        if (allowed := values.get("allowed_token_ids")) and bans.keys() >= set(allowed):
            raise RequestError(
                "allowed_token_ids has only tokens that the model's config bans, or bad_words"
            )
        for name in values.keys() & ("logprobs", "prompt_logprobs"):
            values[name] = min(values[name], self._logits)
        longer = tuple(word for word in words if len(word) > 1)
        return values | {"logit_bias": values["logit_bias"] | bans, "bad_word_ids": longer}

    def _bad_words(self, texts: tuple[str, ...]) -> list[tuple[int, ...]]:
        """The tokens of each word at the start of a text, within it, and after a space."""
        words, tokenizer = set(self._model_bad_words), self._tokenizer
        for text in texts:
            if not tokenizer:
                raise needs_tokenizer("bad_words")
            bare = text.lstrip(" ") or text
            spellings = [tuple(tokenizer.encode_bare(lead + bare)) for lead in ("", " ")]
            spellings.append(tokenizer.encode_markup(bare))
            if max(map(len, spellings)) > MAX_BAD_WORD_TOKENS:
                raise RequestError(
                    f"bad_words has {shown(text)}, of over {MAX_BAD_WORD_TOKENS} tokens"
                )
            words.update(filter(None, spellings))
        return sorted(word for word in words if 0 <= min(word) <= max(word) < self._vocabulary)

    def _adapter(self, name: str | None) -> int:
        names = list(self._options.lora)
        if (name or UNNAMED) in names:
            return 1 + names.index(name or UNNAMED)
        if name is None:
            return 0
        known = ", ".join(shown(other) for other in names if other != UNNAMED)
        remedy = f"the adapters are {known}" if known else "give it with --lora NAME=PATH"
        raise RequestError(f"no adapter is named {shown(name)}: {remedy}", "unknown_adapter")

    def _stop_rule(self, values: dict[str, Any]) -> StopRule:
        """A stop string that is one special token becomes an end token."""
        if values["stop"] and not self._tokenizer:
            raise needs_tokenizer("stop")
        special = self._tokenizer.special if self._tokenizer else {}
        ends = {special[text] for text in values["stop"] if text in special}
        ends = {token for token in ends if token < self._vocabulary}
        ends.update(values["stop_token_ids"], () if values["ignore_eos"] else self._ends)
        return StopRule(
            end_tokens=frozenset(ends),
            strings=tuple(text for text in values["stop"] if text not in special),
            skip_special_tokens=values.get("skip_special_tokens", True),
            ends_loops=values["max_tokens"] == UNLIMITED and self._options.defaults.ends_loops,
        )

    def _stop_reasons(self, values: dict[str, Any]) -> dict[int, str | int]:
        """As in vLLM, the model's own end tokens have none, unless they were to be ignored."""
        special = self._tokenizer.special if self._tokenizer else {}
        named: dict[int, str | int] = {special[s]: s for s in values["stop"] if s in special}
        named |= {token: token for token in values["stop_token_ids"]}
        return {t: name for t, name in named.items() if values["ignore_eos"] or t not in self._ends}
