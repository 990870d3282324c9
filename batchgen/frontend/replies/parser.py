"""Split a finished reply into its reasoning, its answer and its tool calls.

No text is lost: if any call is malformed, all calls stay in the answer, with a warning.
"""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

from batchgen.frontend.replies.formats import HARMONY
from batchgen.frontend.replies.marked_text import CUT, MarkerTokens, plain
from batchgen.frontend.replies.reasoning import Markers
from batchgen.frontend.replies.tool_calls import MALFORMED, CallReader, checked_call
from batchgen.frontend.tokenizer import Piece, Tokenizer
from batchgen.protocol.conversation import REASONING_KEYS
from batchgen.protocol.grammar import Phase, ReasoningFormat
from batchgen.protocol.request import ReplyWarning, ToolCall

_CUE_TOKENS = 64  # of the prompt, in which a response template looks for the reply's start
_HARMONY_THOUGHT = re.compile(
    re.escape(HARMONY.opening) + r"(.*?)(?:<\|end\|>|(?=<\|start\|>|<\|channel\|>)|(\Z))", re.DOTALL
)


class Reply(NamedTuple):
    text: str
    reasoning: str | None = None
    tool_calls: list[ToolCall] | None = None
    warning: ReplyWarning | None = None
    reasoning_tokens: int = 0


class ReplyParser(NamedTuple):
    """Reads the replies to one prompt.

    Attributes:
        phase: where the prompt leaves the reasoning.
        splits: whether the reasoning is taken out of the text.
        calls: None if nothing is to be read as a call.
        response_template: the model's own, for a format that `formats.py` does not list.
    """

    tokenizer: Tokenizer
    marker_tokens: MarkerTokens
    markers: Markers | None
    phase: Phase
    splits: bool
    skips_special_tokens: bool
    calls: CallReader | None
    response_template: "ResponseTemplate | None"

    @property
    def tokens_apart(self) -> frozenset[int]:
        """The tokens that `parse` needs as pieces of their own."""
        return self.marker_tokens.with_special if self.calls else self.marker_tokens.ids

    def parse(
        self, prompt: Sequence[int], output: list[int], pieces: list[Piece], has_ended: bool
    ) -> Reply:
        hidden: Set[int] = self.tokenizer.silent if self.skips_special_tokens else frozenset()
        text = self.marker_tokens.marked(pieces, hidden)
        start = self._reasoning_start(text, output)
        if self.markers and start is not None:
            reply, end = self._read_from_reasoning(self.markers.format, text, start, has_ended)
            written = plain(text[:end])
        else:
            reply, written = self._read_answer(text), ""
        if self.response_template and not reply.warning:
            reply = self.response_template.read(prompt, output[-1], text, has_ended)
        written = written or reply.reasoning or ""
        if not self.splits:
            return reply._replace(text=written + reply.text, reasoning=None)

        if self.markers and start is not None:
            length = self.markers.length(output)
            is_counted = length < len(output) or not reply.tool_calls
        else:
            length, is_counted = len(output), False
        if not is_counted:  # No closing marker shows where the reasoning's tokens end.
            length = min(len(self.tokenizer.encode_bare(written)), length) if written else 0
        return reply._replace(reasoning_tokens=length)

    def _reasoning_start(self, text: str, output: list[int]) -> int | None:
        """If the reply begins with reasoning, the position of its first character."""
        if self.phase is not Phase.START or not self.markers:
            return 0 if self.phase is Phase.REASONING else None
        format = self.markers.format
        if text.lstrip().startswith(format.opening):
            return text.index(format.opening) + len(format.opening)
        # DeepSeek-R1's distillations sometimes close reasoning that they have not opened.
        if format is HARMONY or self.markers.closing_token not in output or format.opening in text:
            return None
        is_in_call = self.calls and any(self.calls.starts(text.partition(format.closing)[0]))
        return None if is_in_call else 0

    def _read_from_reasoning(
        self, format: ReasoningFormat, text: str, start: int, has_ended: bool
    ) -> tuple[Reply, int]:
        """The reply, and the position in `text` where its reasoning ends."""
        thought, closing, answer = text[start:].partition(format.closing)
        end = start + len(thought) + len(closing)
        if format is HARMONY:  # It may go back to its reasoning, so all messages are read alike.
            return self._read_answer(format.opening + text[start:]), end
        answer = re.sub(rf"\A{format.gap}|{format.framing or '(?!)'}", "", answer)

        # A call inside the reasoning is only a draft, unless the reply ends without an answer.
        if self.calls and has_ended and not answer.strip():
            for call in self.calls.starts(thought):
                reply = self._read_answer(thought[call.start() :])
                if reply.tool_calls and not (closing and reply.text):
                    reasoning = plain(thought[: call.start()]).strip()
                    return reply._replace(reasoning=reasoning), start + call.start()
        reply = self._read_answer(answer) if closing else Reply("", warning="unfinished_reasoning")
        return reply._replace(reasoning=plain(thought).strip()), end

    def _read_answer(self, text: str) -> Reply:
        if not self.calls:
            return self._reply(*self._without_framing([text]), [])
        if self.calls.functions:
            with contextlib.suppress(*MALFORMED):
                texts, calls = self.calls.read(text)
                texts, thoughts = self._without_framing(texts)
                if not re.search(self.calls.format.trace, "".join(texts)):
                    return self._reply(texts, thoughts, calls)
        texts, thoughts = self._without_framing([text])
        reply = self._reply(texts, thoughts, [])
        if self.calls.functions or re.search(self.calls.format.trace, "".join(texts)):
            return reply._replace(warning="unparsed_tool_call")
        return reply

    def _without_framing(self, texts: list[str]) -> tuple[list[str], list[re.Match[str]]]:
        """Take apart gpt-oss's messages: the texts of the answer, and those of the reasoning."""
        if not (self.markers and self.markers.format is HARMONY):
            return texts, []
        thoughts = [thought for text in texts for thought in _HARMONY_THOUGHT.finditer(text)]
        answers = (_HARMONY_THOUGHT.sub("<|end|>", text) for text in texts)
        return [part for text in answers for part in re.split(HARMONY.framing, text)], thoughts

    @staticmethod
    def _reply(texts: list[str], thoughts: list[re.Match[str]], calls: list[ToolCall]) -> Reply:
        is_unfinished = thoughts and thoughts[-1][2] is not None and not calls
        warning: ReplyWarning | None = "unfinished_reasoning" if is_unfinished else None
        return _joined(texts, [thought[1] for thought in thoughts], calls, warning)


class ResponseTemplate(NamedTuple):
    """A tokenizer's `response_template`, by which transformers reads calls of `functions`."""

    tokenizer: Tokenizer
    spec: Mapping[str, Any]
    marker_ids: Set[int]
    functions: list[dict[str, Any]]

    def read(self, prompt: Sequence[int], last_token: int, text: str, has_ended: bool) -> Reply:
        """The template expects the end of the prompt before the reply, and the end token after."""
        cue = self.tokenizer.pieces(prompt[-_CUE_TOKENS:], 0, self.tokenizer.silent)
        prefix = "".join(piece.text for piece in cue)
        end = self.tokenizer.spell(last_token) if last_token in self.marker_ids else ""
        text = text.removesuffix(end) + end if has_ended else text + CUT
        reply = self._read(prefix, text)
        return reply._replace(text=reply.text.removesuffix(end).rstrip())

    def _read(self, prefix: str, text: str) -> Reply:
        fields = {name: field | {"optional": True} for name, field in self.spec["fields"].items()}
        if all(field.keys() & {"open", "open_pattern"} for field in fields.values()):
            fields["leftover"] = {}  # transformers would drop the text that no field claims.
        if self.functions:
            with contextlib.suppress(*MALFORMED):
                return self._read_fields(fields, prefix, text)
        fields.pop("tool_calls", None)
        try:
            reply = self._read_fields(fields, prefix, text)
        except MALFORMED:
            return Reply(plain(text), "", None, "unparsed_tool_call")
        return reply._replace(warning="unparsed_tool_call") if self.functions else reply

    def _read_fields(self, fields: dict[str, Any], prefix: str, text: str) -> Reply:
        spec = {**self.spec, "fields": fields}
        parser = self.tokenizer.inner.get_response_parser(spec, prefix=prefix, tools=self.functions)
        thoughts, texts, calls = [], [], list[ToolCall]()
        warning: ReplyWarning | None = None
        for event in [*parser.feed(text), *parser.finalize()[1]]:
            field, value = event["field"], event.get("value")
            if event["type"] == "region_chunk" and event["text"].endswith(CUT):
                if field == "tool_calls":
                    raise ValueError("the reply ends inside a call")
                warning = "unfinished_reasoning" if field in REASONING_KEYS else None
            elif event["type"] != "region_close":
                continue
            elif field == "tool_calls":
                calls += map(checked_call, value if isinstance(value, list) and value else [value])
            elif field in REASONING_KEYS:
                thoughts.append(str(value))
            else:
                texts.append(value if isinstance(value, str) else json.dumps(value))
        return _joined(texts, thoughts, calls, warning)


def reasoning_format_in(response_template: Mapping[str, Any]) -> ReasoningFormat | None:
    for field in (response_template["fields"].get(name, {}) for name in REASONING_KEYS):
        markers = [field.get("open"), field.get("close")]
        if all(isinstance(marker, str) and marker.strip() for marker in markers):
            return ReasoningFormat(opening=markers[0].strip(), closing=markers[1].strip())
    return None


def _joined(
    texts: list[str], thoughts: list[str], calls: list[ToolCall], warning: ReplyWarning | None
) -> Reply:
    texts = [*map(plain, texts)]
    answer = texts[0] if len(texts) == 1 else "\n".join(filter(str.strip, texts))
    reasoning = "\n".join(plain(thought).strip() for thought in thoughts)
    return Reply(answer.strip() if calls else answer, reasoning, calls or None, warning)
