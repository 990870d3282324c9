"""The input processor: from users' requests to the core requests that the engine runs.

`{"prompt": "Hi", "n": 2}` becomes two core requests. They share the tokens of "Hi" and their
sampling settings, and differ in their seeds. What the output processor needs is kept beside them.
"""

import functools
import hashlib
import json
from array import array
from collections.abc import Iterator
from typing import Any

from msgspec import Struct, structs

from batchgen.frontend.grammar.compiler import Grammars
from batchgen.frontend.prompts.choice_tree import ChoiceTree, branch_requests, choice_tree
from batchgen.frontend.prompts.draft_encoder import DraftEncoder
from batchgen.frontend.prompts.encoder import Encoded, PromptEncoder
from batchgen.frontend.replies.parser import ReplyParser
from batchgen.frontend.replies.planner import ReplyPlanner
from batchgen.frontend.replies.stops import StopFilter
from batchgen.frontend.request_size import expected_logprobs, require_bounded
from batchgen.frontend.resolver import ParamsResolver, ResolvedParams
from batchgen.frontend.tokenizer import Tokenizer
from batchgen.models import generation_config
from batchgen.models.base import ModelConfig
from batchgen.protocol.core import CoreRequest, Scoring, Task
from batchgen.protocol.errors import BatchgenError, RequestError, UsageError
from batchgen.protocol.options import Options
from batchgen.protocol.prompt import Chat, Prompt, Several
from batchgen.protocol.request import Draft, Request
from batchgen.protocol.sampling_params import MAX_SAMPLES, SamplingParams

_BLOCK = 256  # requests that are resolved and tokenised together


class PreparedPrompt(Struct, frozen=True, gc=False):
    """One of a request's prompts. Only an OpenAI completion can have several."""

    encoded: Encoded
    core_requests: list[CoreRequest]  # one for each output, or for each branch of `choices`
    parser: ReplyParser | None = None  # None if the output is all text
    echo: str | None = None  # what each output begins with
    choices: ChoiceTree | None = None


class PreparedRequest(Struct, frozen=True, gc=False):
    request: Request
    params: ResolvedParams
    prompts: list[PreparedPrompt]
    core_requests: list[CoreRequest]  # of all its prompts
    tokens: int  # in all of those
    expected_logprobs: int


class InputProcessor:
    """
    Attributes:
        vocabulary: how many tokens may be drawn. Models pad their embeddings past the tokenizer's.
    """

    def __init__(
        self,
        options: Options,
        flags: SamplingParams,
        model: ModelConfig,
        context: int,
        tokenizer: Tokenizer | None,
        config: dict[str, Any],
    ) -> None:
        """`config` is the model's generation_config.json."""
        self._options, self.tokenizer, size = options, tokenizer, model.vocab_size
        self.vocabulary = min(size, tokenizer.size) if tokenizer else size
        named_ends = (
            config.get("eos_token_id", model.eos_token_id),
            tokenizer and tokenizer.end_token,
        )
        ends = frozenset(
            t for t in generation_config.end_tokens(*named_ends) if 0 <= t < self.vocabulary
        )
        if not options.defaults.whole_generation_config:
            config = generation_config.basic_fields(config)
        defaults = generation_config.model_defaults(
            config if options.generation_config == "auto" else {}
        )
        self.resolver = ParamsResolver(
            options, flags, defaults, tokenizer, ends, self.vocabulary, size, bool(model.pooling)
        )
        self._image_problem = model.image_problem
        self.grammars = Grammars(tokenizer, ends)
        self.stop_filter = functools.lru_cache(maxsize=64)(functools.partial(StopFilter, tokenizer))
        self._encoder = PromptEncoder(
            tokenizer, size, context, options.truncate, model.min_prompt_tokens
        )
        self._drafts = DraftEncoder(tokenizer, size, context)
        self._replies = ReplyPlanner(tokenizer, options, self.grammars)
        try:  # A grammar that every line would fail on is the command's fault.
            self._replies.check(self.resolver.defaults())
        except RequestError as error:
            raise UsageError(str(error)) from None

    def require_chat(self) -> None:
        if not self.tokenizer:
            raise BatchgenError(f"{self._options.model} has no chat template: give --chat-template")
        if not self.tokenizer.chat.exists:
            raise BatchgenError(f"{self._options.model} {self.tokenizer.chat.absence}")
        self.tokenizer.chat.require_cue()

    def process(self, requests: list[Request]) -> Iterator[PreparedRequest | RequestError]:
        """For each request, what to run or why it cannot run. The work is done as it is read."""
        for start in range(0, len(requests), _BLOCK):
            block = requests[start : start + _BLOCK]
            resolved = self.resolver.resolve_all(block)
            self._tokenise_ahead(block, resolved)
            for request, params in zip(block, resolved, strict=True):
                if isinstance(request.prompt, RequestError):
                    yield request.prompt
                elif isinstance(params, RequestError):
                    yield params
                else:
                    yield self._prepare_or_fail(request, request.prompt, params)

    def _tokenise_ahead(
        self, block: list[Request], resolved: list[ResolvedParams | RequestError]
    ) -> None:
        """The tokenizer works on all cores if it is given many texts in one call."""
        if not self.tokenizer:
            return
        prompts = [
            request.prompt
            for request, params in zip(block, resolved, strict=True)
            if isinstance(request.prompt, str | Chat)
            and isinstance(params, ResolvedParams)
            and "score_continuation" not in params.values
            and not request.images
        ]
        if prompts:
            self.tokenizer.prefetch(prompts)

    def _prepare_or_fail(
        self, request: Request, prompt: Prompt, params: ResolvedParams
    ) -> PreparedRequest | RequestError:
        try:
            if request.images and (why := self._image_problem):
                raise RequestError(f"the model cannot take images: {why}", "unsupported")
            given = prompt.prompts if isinstance(prompt, Several) else (prompt,)
            if len(given) * params.values["n"] > MAX_SAMPLES:
                message = f"a request may have {MAX_SAMPLES:,} outputs, over all its prompts"
                raise RequestError(message)
            prepare = self._to_generate if params.task is Task.GENERATE else self._to_score
            prompts, core_requests, tokens = [], [], 0
            for place, one in enumerate(given):
                prompts.append(prepared := prepare(request, params, one, place))
                core_requests += prepared.core_requests
                tokens += len(prepared.encoded.tokens) * len(prepared.core_requests)
            logprobs = expected_logprobs(core_requests)
            require_bounded(logprobs, tokens)
        except RequestError as error:
            return error.detached()
        if call := request.call:
            hints = {
                "may_continue": params.task is Task.GENERATE,
                "is_follow_up": call.is_follow_up,
            }
            core_requests = [structs.replace(one, **hints) for one in core_requests]
        return PreparedRequest(request, params, prompts, core_requests, tokens, logprobs)

    def _to_generate(
        self, request: Request, params: ResolvedParams, prompt: Prompt, place: int
    ) -> PreparedPrompt:
        values, n = params.values, params.values["n"]
        encoded = self._encoder.for_generating(prompt, values["max_tokens"])
        tokens = encoded.tokens
        plan = self._replies.plan(prompt, tokens, values, request.api)
        sampling, scoring = params.settings(plan), _scoring_of(request, values)
        max_tokens = min(values["max_tokens"], self._encoder.context - len(tokens))
        echo = self._echo(prompt, encoded) if request.echo else None

        drafts: tuple[array[int] | None, ...] = (None,)
        if predictions := _predictions_for(request, place):
            drafts = self._drafts.encode(predictions[:n], plan.parser, echo) or drafts
        core_requests = [
            CoreRequest(
                Task.GENERATE,
                tokens,
                params.adapter,
                None if index else scoring,  # The first sample scores the prompt for all.
                index > 0,
                sampling,
                max_tokens,
                self._seed(request, place * n + index) if sampling.temperature else 0,
                drafts[min(index, len(drafts) - 1)],
            )
            for index in range(n)
        ]
        return PreparedPrompt(encoded, core_requests, plan.parser, echo)

    def _to_score(
        self, request: Request, params: ResolvedParams, prompt: Prompt, place: int
    ) -> PreparedPrompt:
        values, scoring = params.values, _scoring_of(request, params.values)
        if texts := values.get("score_choices"):
            encoded = self._encoder.for_choices(prompt, texts, self._replies.answer_lead)
            tree = choice_tree(texts, encoded.choices)
            branches = branch_requests(encoded.tokens, params.adapter, tree)
            return PreparedPrompt(encoded, branches, choices=tree)

        if continuation := values.get("score_continuation"):
            encoded = self._encoder.for_scoring(prompt, continuation)
            start = scoring.start if scoring else len(encoded.tokens) - encoded.continuation
            # The likeliest token tells whether the continuation is greedy.
            scoring = Scoring(start, max(1, scoring.top if scoring else 0))
        else:
            encoded = self._encoder.for_generating(prompt, max_tokens=0)
        first = CoreRequest(Task.SCORE, encoded.tokens, params.adapter, scoring)
        siblings = [structs.replace(first, scoring=None, is_sibling=True)] * (values["n"] - 1)
        echo = self._echo(prompt, encoded) if request.echo else None
        return PreparedPrompt(encoded, [first, *siblings], echo=echo)

    def _echo(self, prompt: Prompt, encoded: Encoded) -> str | None:
        if isinstance(prompt, str) and not encoded.cut:
            return prompt
        tokens = encoded.tokens
        return self.tokenizer.continuation(tokens, 0, len(tokens)) if self.tokenizer else None

    def _seed(self, request: Request, index: int) -> int:
        own = request.params.seed
        source: list[object] = (
            [self._options.seed, str(request.id), request.occurrence] if own is None else [own]
        )
        if request.call and own is None:
            source.append(request.call.key)
        digest = hashlib.blake2b(json.dumps([*source, index]).encode(), digest_size=8).digest()
        return int.from_bytes(digest, "little", signed=True)


def _scoring_of(request: Request, values: dict[str, Any]) -> Scoring | None:
    """For the whole prompt, if the request asks for that. Its first token cannot be scored."""
    top = values.get("logprobs" if request.echo else "prompt_logprobs")
    return None if top is None else Scoring(1, top)


def _predictions_for(request: Request, place: int) -> tuple[Draft, ...]:
    """For the outputs of one of its prompts. The run that made them may have had another `n`."""
    prediction: Any = request.params.prediction  # Its check has made it text or token ids.
    if prediction:
        return (Draft(prediction) if isinstance(prediction, str) else Draft(token_ids=prediction),)
    if not request.drafts:
        return ()
    prompts = len(request.prompt.prompts) if isinstance(request.prompt, Several) else 1
    each = len(request.drafts) // prompts
    return request.drafts[place * each : (place + 1) * each]
