"""Text with a row's values in it, as `--template`, `--system` and `--choice` take.

With the row `{"id": 7, "turns": [{"text": "Hi"}]}`, the template `{id}: {turns[0].text} \\boxed{x}`
gives `7: Hi \\boxed{x}`. A name or a path in braces is a placeholder. Other braces are text, and so
are the arguments of LaTeX commands, so JSON and LaTeX need no escaping.
"""

import difflib
import functools
import json
import re
from collections.abc import Mapping
from typing import Any

from batchgen.formats.fields import column, folded, missing, structured
from batchgen.formats.readers.records import Row
from batchgen.protocol.conversation import as_data
from batchgen.protocol.errors import RequestError, UsageError, shown
from batchgen.protocol.prompt import FilledText

_LITERAL_BRACE = '{"{"}'  # It is neither JSON nor LaTeX, so it cannot be meant as written.
_AS_TEXT = f"To send the braces as text, write the opening one as {_LITERAL_BRACE}."
_BRACES = re.compile(
    re.escape(_LITERAL_BRACE)
    # A LaTeX command and its arguments. In `\frac{{a}}{{b}}`, the inner braces are placeholders.
    + r"|\\[A-Za-z]{2,}\*?(?:\[[^\[\]{}]*\])?(?:\{[^{}\n]*\}|\{\{[^{}\n]+\}\})+"
    + r"|\{(?P<place>[^{}\n]{1,200})\}"
    + r"|\{(?P<unclosed>\w+)\b(?!:\s|\{)"
)
_INNER_PLACE = re.compile(r"(?<=\{)\{(?P<place>[^{}\n]+)\}")
_STEP = re.compile(r"""\.([^.\[\]\s]+)|\[(?:"([^"]*)"|'([^']*)'|([\w -]+))\]""")
_PATH = re.compile(rf"([^.\[\]]+)((?:{_STEP.pattern})+)")
# Where Jinja or Python's formatting would have a variable: `{ name }`, `{name!r}`, `{doc.name}`.
_VARIABLE = re.compile(r"\s*([^\W\d][\w -]*?)\s*($|[!|.\[]|:\S)")
_MIN_SIMILARITY = 0.8  # of a misspelt name to a column's, as difflib measures it


class Template:
    """A template, for one pass over the input. `flag` is its name in error messages."""

    def __init__(self, text: str, flag: str) -> None:
        self.text, self._flag = text, flag
        self._braces = _braces_in(text)
        self._places = [found["place"] for found in self._braces if found.lastgroup == "place"]
        # Each row must have a value for these. Places that turn out to name a column are added.
        self._required = {found["place"] for found in self._braces if _is_placeholder(found)}
        self._is_checked = False
        self.columns = {*self._places, *map(root_of, self._places)}  # columns that it may use

    def fill(self, row: Mapping[str, Any]) -> FilledText:
        """Raises `UsageError` if the first rows show that the template has a mistake."""
        named = {place for place in self._places if has_path(row, place)}
        if not self._is_checked:
            self._refuse_near_misses(row, named)
            self._is_checked = bool(named) or not self._required
        self._required |= named

        text, cells, copied = "", [], 0
        for found in self._braces:
            text += self.text[copied : found.start()]
            copied = found.end()
            if found.lastgroup == "place" and found["place"] in self._required:
                value = self._value(row, found["place"])
                cells.append((len(text), len(text) + len(value)))
                text += value
            else:
                text += "{" if found[0] == _LITERAL_BRACE else found[0]
        filled = FilledText(text + self.text[copied:])
        filled.cells = cells
        return filled

    def _value(self, row: Mapping[str, Any], place: str) -> str:
        wanted = f"{{{place}}} in {self._flag}"
        if not has_path(row, place):
            raise missing(f"value for {wanted}", row, _AS_TEXT)
        value = value_at(row, place, wanted)
        if value is None:
            raise missing(f"value for {wanted}", row)
        return value if isinstance(value, str) else json.dumps(as_data(value), ensure_ascii=False)

    def _refuse_near_misses(self, row: Mapping[str, Any], named: set[str]) -> None:
        for found in self._braces:
            if fault := self._fault(found, row, named):
                raise UsageError(f"{self._flag} has {fault} {_AS_TEXT}")

    def _fault(self, found: re.Match[str], row: Mapping[str, Any], named: set[str]) -> str | None:
        if found.lastgroup == "unclosed" and column(row, found["unclosed"]):
            return f"{found[0]} with no closing brace."
        if found.lastgroup != "place":
            return None
        place = found["place"]
        if place in named:
            before, after = self.text[: found.start()], self.text[found.end() :]
            is_doubled = found.re is _BRACES and re.search(r"(?<![_^])\{\Z", before)
            if is_doubled and after.startswith("}"):
                return f"{{{found[0]}}}. For the column's value, write {found[0]}."
            return None
        # A row that has `text1` and lacks `text2` is no sign of a misspelling.
        used = {column(row, other) for other in named if place.isidentifier()}
        if meant := _meant(place, [name for name in row if name not in used]):
            return f"{found[0]}, which names no column. Did you mean {{{meant}}}?"
        if isinstance(row, Row) and place in self._required:  # A table's rows are all alike.
            return f"{found[0]}, which names no column. There are {shown(list(row))}."
        return None


@functools.cache
def _braces_in(text: str) -> list[re.Match[str]]:
    braces: list[re.Match[str]] = []
    for found in _BRACES.finditer(text):
        is_latex = found[0].startswith("\\")
        braces += _INNER_PLACE.finditer(text, *found.span()) if is_latex else [found]
    return braces


def _is_placeholder(found: re.Match[str]) -> bool:
    """Whether braces can only be meant for a column. In `x^{n}` or `{1, 2}`, they may be text."""
    if found.lastgroup != "place" or found.re is not _BRACES:
        return False
    is_script = found.string.endswith(("^", "_"), 0, found.start())
    return not is_script and root_of(found["place"].strip()).isidentifier()


def _meant(place: str, columns: list[str]) -> str | None:
    """For a placeholder that names no column, the column that was probably meant."""
    variable = _VARIABLE.match(place)
    if not variable:
        return None
    names = {folded(name): name for name in columns}
    for name in (variable[1], *re.findall(r"[.\[]['\"]?(\w+)", place)):
        if close := difflib.get_close_matches(folded(name), names, 1, _MIN_SIMILARITY):
            return names[close[0]]
    return None


def root_of(path: str) -> str:
    """The column that a path such as `turns[0].text` goes into."""
    found = _PATH.fullmatch(path)
    return found[1] if found else path


def has_path(row: Mapping[str, Any], path: str) -> bool:
    return bool(column(row, path) or column(row, root_of(path)))


def value_at(row: Mapping[str, Any], path: str, wanted: str) -> Any:
    """For a row that `has_path`. A column called `a.b` comes first. `wanted` is for messages."""
    if key := column(row, path):
        return row[key]
    reached = root_of(path)
    value = row[column(row, reached) or reached]
    if isinstance(row, Row) and isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        value = structured(f"{reached}, for {wanted},", value)
    for step in _STEP.finditer(path, len(reached)):
        key = step[step.lastindex or 0]
        is_index = isinstance(value, list) and re.fullmatch("-?[0-9]+", key)
        if is_index and -len(value) <= int(key) < len(value):
            value = value[int(key)]
        elif isinstance(value, dict) and key in value:
            value = value[key]
        else:
            raise RequestError(f"the line has no value for {wanted}: {reached} {_described(value)}")
        reached += step[0]
    return value


def _described(value: Any) -> str:
    if isinstance(value, dict):
        return f"has the keys {', '.join(map(shown, list(value)[:20])) or 'none'}"
    if isinstance(value, list):
        return f"is a list of {len(value)}"
    return "is null" if value is None else f"is {shown(value)}"
