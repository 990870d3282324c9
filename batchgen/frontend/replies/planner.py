"""Decide, for each prompt, what restricts its replies and how they are read.

Many prompts need neither. One with `tool_choice: required` under Qwen3's template gets a grammar
that waits for `</think>` and then allows only calls, and a parser for reasoning and calls.
"""

import functools
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from batchgen.frontend.grammar.compiler import Grammars
from batchgen.frontend.grammar.source import Calls, Shape, parameters_of
from batchgen.frontend.prompts.encoder import needs_tokenizer
from batchgen.frontend.replies.formats import (
    CALL_FORMATS,
    HARMONY,
    REASONING_FORMATS,
    CallFormat,
    format_of,
    names_of,
)
from batchgen.frontend.replies.marked_text import MarkerTokens
from batchgen.frontend.replies.parser import ReplyParser, ResponseTemplate, reasoning_format_in
from batchgen.frontend.replies.reasoning import Markers
from batchgen.frontend.replies.tool_calls import CallReader
from batchgen.frontend.tokenizer import Tokenizer
from batchgen.protocol.constraints import Constraint, constraint_of
from batchgen.protocol.conversation import REASONING_KEYS
from batchgen.protocol.errors import RequestError, UsageError, brief
from batchgen.protocol.grammar import GrammarSpec, Phase, ReasoningFormat, ReasoningRule
from batchgen.protocol.options import Options, one_of
from batchgen.protocol.prompt import Chat, Prompt
from batchgen.protocol.request import Api

_NO_CHAT = Chat([])


class ReplyPlan(NamedTuple):
    grammar: GrammarSpec | None = None
    parser: ReplyParser | None = None
    end_tokens: tuple[int, ...] = ()  # in addition to the model's own
    stops_after: tuple[ReasoningFormat, Phase] | None = None  # as `StopRule.after`


class _Formats(NamedTuple):
    """How the replies under one chat template are written."""

    markers: Markers | None
    calls: CallFormat | None
    response_template: dict[str, Any] | None  # the tokenizer's, if the other two do not suffice
    can_reason: bool
    writes_opening: bool  # whether the chat template can write the marker that opens reasoning
    reasoning_patterns: str  # text that names each marker of reasoning
    call_patterns: str  # the same for calls

    @property
    def is_harmony(self) -> bool:
        return self.markers is not None and self.markers.format is HARMONY


_PLAIN = ReplyPlan()


class ReplyPlanner:
    def __init__(self, tokenizer: Tokenizer | None, options: Options, grammars: Grammars) -> None:
        self._tokenizer, self._grammars = tokenizer, grammars
        self._reasoning_parser = options.reasoning_parser
        self._call_parser = options.tool_call_parser
        # False for a resumed job that release 0.3.0 or an earlier one began.
        self._splits_by_default = options.defaults.split_reasoning
        one_of("--tool-call-parser", self._call_parser, ["auto", "none", *names_of(CALL_FORMATS)])
        if self._reasoning_parser not in (None, "none"):
            names = ["auto", "none", *names_of(REASONING_FORMATS)]
            one_of("--reasoning-parser", self._reasoning_parser, names)
            if not tokenizer:
                raise UsageError(str(needs_tokenizer("--reasoning-parser")))
        self._formats = functools.cache(self._find_formats)
        self._marker_tokens = functools.cache(MarkerTokens)
        self._default = self._formats(self._source(_NO_CHAT))

    def check(self, values: dict[str, Any]) -> None:
        """Raise the error that every prompt with these sampling values would."""
        self._budget(values, self._default)
        if (constraint := constraint_of(values)) and values["max_tokens"]:
            _refuse_clashes(values)
            self._grammars.source(Shape(constraint))

    def plan(
        self, prompt: Prompt, tokens: Sequence[int], values: dict[str, Any], api: Api | None
    ) -> ReplyPlan:
        if not values["max_tokens"]:
            return _PLAIN
        if not (tokenizer := self._tokenizer):
            self.check(values)
            return _PLAIN
        chat = prompt if isinstance(prompt, Chat) else _NO_CHAT
        formats = self._formats_for(chat)
        markers = formats.markers
        constraint = constraint_of(values)
        budget = self._budget(values, formats)
        phase = self._phase(chat, tokens, markers)
        splits = self._splits(chat, api, formats, phase)
        if not (splits or chat.tools or constraint or budget is not None):
            return _PLAIN

        calls = self._enforced_calls(chat, formats, constraint, budget)
        functions = self._functions(chat, formats)
        grammar = None
        if constraint or calls:
            _refuse_clashes(values)
        if splits or functions or calls or budget is not None or self._must_wait(formats, phase):
            grammar = self._grammar(tokenizer, Shape(constraint, calls), markers, phase, budget)
        elif constraint:
            grammar = GrammarSpec(self._grammars.source(Shape(constraint)))
        if not (splits or functions):
            return ReplyPlan(grammar)

        reader = None
        if formats.calls and (functions or formats.is_harmony):  # gpt-oss has built-in tools.
            reader = CallReader(formats.calls, functions, is_enforced=calls is not None)
        patterns = formats.reasoning_patterns + (formats.call_patterns if reader else "")
        marker_tokens = self._marker_tokens(tokenizer, patterns)
        # A response template may not fit what a grammar writes, or the second half of a message.
        spec, template = formats.response_template, None
        if spec and not (calls or constraint) and (self._ends_with_cue(chat) or not markers):
            template = ResponseTemplate(tokenizer, spec, marker_tokens.ids, functions)
        parser = ReplyParser(
            tokenizer=tokenizer,
            marker_tokens=marker_tokens,
            markers=markers,
            phase=phase,
            splits=splits,
            skips_special_tokens=values.get("skip_special_tokens", True),
            calls=reader,
            response_template=template,
        )
        end = tokenizer.markup.get(formats.calls.end_token) if formats.calls and functions else None
        end_tokens = () if end is None or values["ignore_eos"] else (end,)
        return ReplyPlan(grammar, parser, end_tokens, self._stops_after(parser, values["stop"]))

    def answer_lead(self, prompt: Prompt, text: str, tokens: Sequence[int]) -> str:
        """The markup that takes a prompt, whose `text` this is, to where its answer begins."""
        chat = prompt if isinstance(prompt, Chat) else _NO_CHAT
        formats = self._formats_for(chat)
        if not (formats.markers and self._splits_by_default):
            return ""
        format = formats.markers.format
        phase = self._phase(chat, tokens, formats.markers)
        if phase is Phase.REASONING:
            return format.ending + format.header
        if phase is Phase.ANSWER:
            return ""
        if formats.is_harmony:
            return format.header
        if chat is not _NO_CHAT and formats.writes_opening and re.search(format.requested_by, text):
            return format.opening + format.padding + format.ending
        return ""

    def _formats_for(self, chat: Chat) -> _Formats:
        is_default = not (chat.tools or chat.chat_template)  # Either can choose another template.
        return self._default if is_default else self._formats(self._source(chat))

    def _ends_with_cue(self, chat: Chat) -> bool:
        """Whether the prompt is a conversation in which the assistant starts a new message."""
        return chat is not _NO_CHAT and not (
            self._tokenizer and self._tokenizer.chat.continues(chat)
        )

    def _phase(self, chat: Chat, tokens: Sequence[int], markers: Markers | None) -> Phase:
        if not markers:
            return Phase.ANSWER
        is_cue = self._ends_with_cue(chat)
        phase = markers.phase_after(tokens, is_cue)
        is_continued = chat is not _NO_CHAT and not is_cue  # Then its answer has begun.
        return Phase.ANSWER if phase is Phase.START and is_continued else phase

    def _splits(self, chat: Chat, api: Api | None, formats: _Formats, phase: Phase) -> bool:
        """Whether the reasoning is taken out of the text."""
        if api and api.splits_reasoning is False:  # Its result has no place for reasoning.
            return False
        if self._reasoning_parser is not None:
            return self._reasoning_parser != "none"
        if (api and api.splits_reasoning) or chat.tools:
            return True
        if formats.is_harmony and (chat is not _NO_CHAT or phase is Phase.START):
            return True
        is_plain_text = formats.is_harmony and phase is Phase.ANSWER
        return self._splits_by_default and formats.can_reason and not is_plain_text

    def _must_wait(self, formats: _Formats, phase: Phase) -> bool:
        """Whether a grammar must let some markup come first, even in a reply that is not split."""
        is_before_header = formats.is_harmony and phase is Phase.START
        return self._splits_by_default and (phase is Phase.REASONING or is_before_header)

    def _stops_after(
        self, parser: ReplyParser, stops: Sequence[str]
    ) -> tuple[ReasoningFormat, Phase] | None:
        markers = parser.markers
        if not (stops and markers and parser.splits and self._splits_by_default):
            return None
        if any(markers.format.closing in stop for stop in stops):  # It is meant for the reasoning.
            return None
        return markers.format, parser.phase

    def _budget(self, values: dict[str, Any], formats: _Formats) -> int | None:
        budget: int | None = values.get("thinking_token_budget")
        if budget is None:
            return None
        if not formats.markers:
            raise RequestError(
                "thinking_token_budget needs a model that reasons, and the chat template shows no "
                "reasoning: name its format with --reasoning-parser",
                "unsupported",
            )
        if values.get("allowed_token_ids"):
            message = "allowed_token_ids cannot be combined with thinking_token_budget"
            raise RequestError(message, "unsupported")
        return budget

    def _functions(self, chat: Chat, formats: _Formats) -> list[dict[str, Any]]:
        """The functions whose calls are to be read."""
        if not chat.tools or self._call_parser == "none":
            return []
        template = formats.response_template
        if formats.calls or (template and "tool_calls" in template["fields"]):
            return chat.callable_tools
        if chat.callable_tools and self._splits_by_default:
            raise RequestError(
                "the chat template shows no known format of tool calls: name the format with "
                "--tool-call-parser, or pass --tool-call-parser none to leave calls in the text",
                "unsupported",
            )
        return []

    def _enforced_calls(
        self, chat: Chat, formats: _Formats, constraint: Constraint | None, budget: int | None
    ) -> Calls | None:
        """The calls that a grammar must write, if the request cannot be honoured without one."""
        if not (functions := chat.callable_tools):
            return None
        reasons = {
            "tool_choice": chat.must_call,
            "parallel_tool_calls": chat.parallel_tool_calls is False,
            "a strict function": any(function.get("strict") for function in functions),
            "structured output beside tools": constraint is not None,
            # After its budget, gpt-oss could open its reasoning again.
            "thinking_token_budget": budget is not None and formats.is_harmony,
        }
        if not (reason := next((name for name, holds in reasons.items() if holds), None)):
            return None
        if not formats.calls:
            raise RequestError(
                f"{reason} needs a grammar for the model's tool calls, and their format is not "
                "known: name it with --tool-call-parser",
                "unsupported",
            )
        is_single = chat.parallel_tool_calls is False or isinstance(chat.tool_choice, dict)
        schemas = tuple((function["name"], parameters_of(function)) for function in functions)
        return Calls(formats.calls, schemas, required=chat.must_call, parallel=not is_single)

    def _grammar(
        self,
        tokenizer: Tokenizer,
        shape: Shape,
        markers: Markers | None,
        phase: Phase,
        budget: int | None,
    ) -> GrammarSpec | None:
        is_free = shape == Shape()
        if is_free and (budget is None or phase is Phase.ANSWER):
            return None
        if phase is Phase.ANSWER or not markers:
            return GrammarSpec(self._grammars.source(shape))
        format = markers.format
        if is_free:
            forced = tokenizer.encode_markup(format.closing + format.bridge + format.header)
            return GrammarSpec(None, ReasoningRule(format, phase, budget, forced, ()))

        last = (
            () if markers.closing_token is not None else tokenizer.encode_markup(format.closing[-1])
        )
        rule = ReasoningRule(format, phase, budget, tokenizer.encode_markup(format.closing), last)
        shape, start = shape._replace(header=format.header), None
        answer = self._grammars.source(shape._replace(bridge=format.bridge))
        if phase is Phase.START:
            start = self._grammars.source(shape._replace(opening=format.opening))
        call = None
        if (calls := shape.calls) and format is not HARMONY:  # A call may end the reasoning.
            opening = tokenizer.markup.get(calls.format.opening, calls.format.opening)
            rule = rule._replace(call_opening=opening, must_call=calls.required)
            call = self._grammars.source(Shape(calls=calls._replace(required=True, is_opened=True)))
        return GrammarSpec(start, rule, answer, call)

    def _source(self, chat: Chat) -> str:
        try:
            return self._tokenizer.chat.source(chat) if self._tokenizer else ""
        except RequestError:  # There is no chat template.
            return ""

    def _find_formats(self, chat_template: str) -> _Formats:
        reasoning = format_of(REASONING_FORMATS, chat_template, self._reasoning_parser)
        calls = format_of(CALL_FORMATS, chat_template, self._call_parser)
        template = self._response_template()
        if template and not reasoning:
            reasoning = reasoning_format_in(template)
        has_reasoning_field = bool(template and template["fields"].keys() & set(REASONING_KEYS))
        if calls and (reasoning or not has_reasoning_field):
            template = None  # The listed formats read more spellings, and values with tags in them.
        patterns = json.dumps(template, ensure_ascii=False)
        if reasoning:
            patterns += reasoning.opening + reasoning.ending + reasoning.header + reasoning.framing
        return _Formats(
            markers=Markers(self._tokenizer, reasoning) if self._tokenizer and reasoning else None,
            calls=None if self._call_parser == "none" else calls,
            response_template=template,
            can_reason=bool(reasoning) or has_reasoning_field,
            writes_opening=bool(reasoning and reasoning.opening in chat_template),
            reasoning_patterns=patterns,
            call_patterns=calls.start + calls.end + calls.trace if calls else "",
        )

    def _response_template(self) -> dict[str, Any] | None:
        """The response template that the tokenizer comes with, unless a parser has been named."""
        is_named = {self._reasoning_parser, self._call_parser} - {None, "auto", "none"}
        if is_named or not self._tokenizer:
            return None
        if not (template := getattr(self._tokenizer.inner, "response_template", None)):
            return None
        try:
            self._tokenizer.inner.get_response_parser(template, prefix="")
        except (ValueError, TypeError) as error:
            if self._reasoning_parser == "none" or not self._splits_by_default:
                return None
            raise UsageError(
                f"transformers cannot use the model's response_template ({brief(error)}): upgrade "
                "transformers, or pass --reasoning-parser with a format's name or none"
            ) from None
        return dict(template)


def _refuse_clashes(values: dict[str, Any]) -> None:
    for name in ("ignore_eos", "min_tokens", "allowed_token_ids"):
        if values.get(name):
            why = "chooses the tokens" if name == "allowed_token_ids" else "decides the length"
            message = f"{name} cannot be combined with structured output, which {why}"
            raise RequestError(message, "unsupported")
