"""What restricts an output's tokens, and where its reasoning ends, as plain data."""

import enum
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat:
    """A reply is `opening`, reasoning, `closing`, `bridge`, and then calls or `header` and text.

    Everything up to the bridge may be left out.

    Attributes:
        gap: a pattern for the markup between `closing` and the answer.
        framing: a pattern for other markup that belongs to no text.
        padding: the newline, if any, that the template writes around the markers.
        requested_by: a pattern in the prompt without which the model answers at once.
    """

    names: tuple[str, ...] = ()
    sign: str = ""
    opening: str
    closing: str
    bridge: str = ""
    header: str = ""
    gap: str = r"(?:\s*\n)?"
    framing: str = ""
    padding: str = ""
    requested_by: str = ""

    @property
    def ending(self) -> str:
        """The markup that ends the reasoning, up to the answer's header or the first call."""
        return self.padding + self.closing + 2 * self.padding + self.bridge


class Phase(enum.Enum):
    START = enum.auto()  # The reply may open its reasoning, or answer at once.
    REASONING = enum.auto()
    ANSWER = enum.auto()


class ReasoningRule(NamedTuple):
    """What one request asks of its reasoning.

    Attributes:
        forced: the tokens that close the reasoning when the budget is spent.
        last: if a grammar follows a closing marker that is text, the token for its last character.
            That is forced, or a token such as `>{"` could begin the answer outside the grammar.
        call_opening: the token or text that starts a call, if a call may end the reasoning.
        must_call: whether that starts a call anywhere, and not only at the start of a line.
    """

    format: ReasoningFormat
    phase: Phase
    budget: int | None
    forced: tuple[int, ...]
    last: tuple[int, ...]
    call_opening: int | str | None = None
    must_call: bool = False


class GrammarSpec(NamedTuple):
    """The grammars of an output, in Lark's syntax. With none, it is only a budget for reasoning."""

    start: str | None  # for the first token, unless the prompt ends inside the reasoning
    reasoning: ReasoningRule | None = None
    answer: str | None = None  # for the first token after the reasoning, which must then end
    call: str | None = None  # for a tool call that is opened inside the reasoning
