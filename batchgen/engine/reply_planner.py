"""Decide, for each prompt, what restricts its replies and how they are read.

Most prompts need neither. One with `tool_choice: required` under Qwen3's template gets a grammar
that waits for `</think>` and then allows only calls, and a parser for reasoning and calls.
"""

import functools
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from batchgen.data.constraints import Constraint, constraint_of
from batchgen.data.errors import RequestError, UsageError, brief
from batchgen.data.options import Options, one_of
from batchgen.data.prompt import Chat, Prompt
from batchgen.text import replies
from batchgen.text.grammar_source import Calls, Shape, parameters_of
from batchgen.text.grammars import Grammar, Grammars
from batchgen.text.prompts import needs_tokenizer
from batchgen.text.reasoning import Markers, Phase, ReasoningRule
from batchgen.text.replies import ReplyParser, ResponseTemplate
from batchgen.text.reply_formats import (
    CALL_FORMATS,
    HARMONY,
    REASONING_FORMATS,
    CallFormat,
    format_of,
    names_of,
)
from batchgen.text.tokenizer import Tokenizer

log = logging.getLogger("batchgen")

_NO_CHAT = Chat([])


class ReplyPlan(NamedTuple):
    grammar: Grammar | None = None
    parser: ReplyParser | None = None
    end_tokens: tuple[int, ...] = ()  # beside the model's own


class _Formats(NamedTuple):
    markers: Markers | None
    calls: CallFormat | None

    @property
    def is_harmony(self) -> bool:
        return self.markers is not None and self.markers.format is HARMONY


_PLAIN = ReplyPlan()


class ReplyPlanner:
    def __init__(self, tokenizer: Tokenizer | None, options: Options, ends: frozenset[int]) -> None:
        self._tokenizer, self._ends = tokenizer, ends
        self._reasoning_parser, self._call_parser = (
            options.reasoning_parser,
            options.tool_call_parser,
        )
        one_of("--tool-call-parser", self._call_parser, ["auto", "none", *names_of(CALL_FORMATS)])
        if self._reasoning_parser is not None:
            names = ["auto", "none", *names_of(REASONING_FORMATS)]
            one_of("--reasoning-parser", self._reasoning_parser, names)
        self._warned: set[str] = set()
        self._formats = functools.cache(self._find_formats)
        self._template = functools.cache(self._make_template)
        self._own = self._own_template()
        self._default = self._formats(self._source(_NO_CHAT))
        self._announce()

    def check(self, values: dict[str, Any]) -> None:
        """Raise what every prompt with these values would."""
        self._budget(values, self._default)
        if (constraint := constraint_of(values)) and values["max_tokens"]:
            _refuse_clashes(values)
            self._grammars.parser(Shape(constraint))

    def plan(
        self, prompt: Prompt, tokens: Sequence[int], values: dict[str, Any], endpoint: str | None
    ) -> ReplyPlan:
        chat = prompt if isinstance(prompt, Chat) else _NO_CHAT
        constraint, tokenizer = constraint_of(values), self._tokenizer
        if not values["max_tokens"]:
            return _PLAIN
        if not tokenizer:
            self.check(values)
            return _PLAIN
        is_default = not (chat.tools or chat.chat_template)  # Either can choose another template.
        formats = self._default if is_default else self._formats(self._source(chat))
        markers, budget = formats.markers, self._budget(values, formats)
        splits = self._splits(prompt, tokens, endpoint, formats)
        functions = self._functions(chat, formats)
        calls = self._enforced_calls(chat, formats, constraint, budget)
        if constraint or calls:
            _refuse_clashes(values)
        if not (splits or functions or calls or budget is not None):
            return self._unsplit(tokenizer, markers, tokens, constraint) if constraint else _PLAIN

        is_cue = chat is not _NO_CHAT and not tokenizer.chat.continues(chat)
        phase = markers.phase_after(tokens, is_cue) if markers else Phase.ANSWER
        if phase is Phase.START and chat is not _NO_CHAT and not is_cue:
            phase = Phase.ANSWER  # The message that is continued has begun its answer.
        grammar = self._grammar(tokenizer, Shape(constraint, calls), markers, phase, budget)
        if not (splits or functions):
            return ReplyPlan(grammar)

        # The model's own template may not fit what a grammar writes, or half of a reply.
        is_own = bool(self._own) and not (calls or constraint) and (is_cue or not markers)
        call_format = formats.calls if functions else None
        parser = ReplyParser(
            tokenizer=tokenizer,
            template=self._template(tokenizer, markers, call_format, is_own),
            markers=markers,
            phase=phase,
            splits=splits,
            calls=formats.calls if formats.is_harmony else call_format,  # It has built-in tools.
            functions=functions,
            is_enforced=calls is not None,
        )
        end = tokenizer.markup.get(call_format.end_token) if call_format else None
        return ReplyPlan(grammar, parser, () if end is None or values["ignore_eos"] else (end,))

    def _unsplit(
        self,
        tokenizer: Tokenizer,
        markers: Markers | None,
        tokens: Sequence[int],
        constraint: Constraint,
    ) -> ReplyPlan:
        """The text is all of the output, so the grammar begins with the first token."""
        if markers and markers.phase_after(tokens, is_cue=True) is Phase.REASONING:
            self._warn(
                "The prompt opens the model's reasoning, and the structured output is forced "
                "there. To have it follow the reasoning, pass --reasoning-parser auto."
            )
        return ReplyPlan(Grammar(tokenizer.size, self._grammars.parser(Shape(constraint))))

    def _splits(
        self, prompt: Prompt, tokens: Sequence[int], endpoint: str | None, formats: _Formats
    ) -> bool:
        """Unless asked, the text of lines that earlier releases ran rightly keeps its reasoning."""
        if endpoint == "/v1/completions":  # Its result has no place for reasoning.
            return False
        if self._reasoning_parser is not None:
            return self._reasoning_parser != "none"
        if endpoint == "/v1/responses" or (isinstance(prompt, Chat) and prompt.tools):
            return True
        markers = formats.markers
        if not (markers and formats.is_harmony):
            return False
        return isinstance(prompt, Chat) or markers.phase_after(tokens, is_cue=True) is Phase.START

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
        """Those whose calls are to be read."""
        if not chat.tools or self._call_parser == "none":
            return []
        if formats.calls or (self._own and "tool_calls" in self._own["fields"]):
            return chat.callable_tools
        if chat.callable_tools and not chat.must_call:  # Otherwise the line is refused.
            self._warn(
                "The model's chat template shows no known format of tool calls, so calls stay in "
                "the text. --tool-call-parser names one."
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
    ) -> Grammar | None:
        is_free = shape == Shape()
        if phase is Phase.ANSWER or not markers:
            return None if is_free else Grammar(tokenizer.size, self._grammars.parser(shape))
        format = markers.format
        if is_free:
            forced = tokenizer.encode_markup(format.closing + format.bridge + format.header)
            rule = ReasoningRule(markers, phase, budget, forced, ())
            return None if budget is None else Grammar(tokenizer.size, None, rule)

        last = (
            () if markers.closing_token is not None else tokenizer.encode_markup(format.closing[-1])
        )
        rule = ReasoningRule(markers, phase, budget, tokenizer.encode_markup(format.closing), last)
        shape, start = shape._replace(header=format.header), None
        answer = self._grammars.parser(shape._replace(bridge=format.bridge))
        if phase is Phase.START:
            start = self._grammars.parser(shape._replace(opening=format.opening))
        return Grammar(tokenizer.size, start, rule, answer, self._grammars.no_ends)

    @functools.cached_property
    def _grammars(self) -> Grammars:
        if not self._tokenizer:
            raise needs_tokenizer("structured output")
        return Grammars(self._tokenizer, self._ends)

    def _source(self, chat: Chat) -> str:
        try:
            return self._tokenizer.chat.source(chat) if self._tokenizer else ""
        except RequestError:  # There is no chat template.
            return ""

    def _find_formats(self, chat_template: str) -> _Formats:
        reasoning = format_of(REASONING_FORMATS, chat_template, self._reasoning_parser)
        if self._own and not reasoning:
            reasoning = replies.reasoning_format_in(self._own)
        calls = format_of(CALL_FORMATS, chat_template, self._call_parser)
        return _Formats(
            Markers(self._tokenizer, reasoning) if self._tokenizer and reasoning else None,
            None if self._call_parser == "none" else calls,
        )

    def _own_template(self) -> dict[str, Any] | None:
        """The response template that the model comes with, unless a parser has been named."""
        is_named = {self._reasoning_parser, self._call_parser} - {None, "auto", "none"}
        own = getattr(self._tokenizer.inner, "response_template", None) if self._tokenizer else None
        if is_named or not (own and self._tokenizer):
            return None
        try:
            self._tokenizer.inner.get_response_parser(own, prefix="")
        except (ValueError, TypeError) as error:
            self._warn(f"The model's response template is passed over: {brief(error)}")
            return None
        return dict(own)

    def _make_template(
        self, tokenizer: Tokenizer, markers: Markers | None, calls: CallFormat | None, is_own: bool
    ) -> ResponseTemplate:
        reasoning = markers.format if markers else None
        if self._own and is_own:
            return ResponseTemplate(tokenizer, replies.completed(self._own, reasoning), is_own)
        return ResponseTemplate(tokenizer, replies.composed(reasoning, calls), is_own)

    def _announce(self) -> None:
        markers, name = self._default.markers, self._reasoning_parser
        if name not in (None, "none") and not self._tokenizer:
            raise UsageError(str(needs_tokenizer("--reasoning-parser")))
        if name == "auto" and not (markers or self._own):
            self._warn(
                "The model's chat template shows no reasoning, so none is split off. "
                "--reasoning-parser can name its format."
            )
        elif name is None and markers and not self._default.is_harmony:
            log.info(
                "The model can reason. Unless a line has tools, its reasoning stays in the text: "
                "--reasoning-parser auto splits it off."
            )

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s", message)


def _refuse_clashes(values: dict[str, Any]) -> None:
    for name in ("ignore_eos", "min_tokens", "allowed_token_ids"):
        if values.get(name):
            why = "chooses its own tokens" if name == "allowed_token_ids" else "ends when it must"
            message = f"{name} cannot be combined with structured output, which {why}"
            raise RequestError(message, "unsupported")
