"""`--template`: text with a row's values in it.

With the row `{"id": 7, "turns": [{"text": "Hi"}]}`, the template `{id}: {turns[0].text} \\boxed{}`
gives `7: Hi \\boxed{}`. Braces that name no column are text, so LaTeX and JSON need no escaping.
"""

import difflib
import functools
import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from batchgen.data.errors import RequestError, shown
from batchgen.job.fields import column, folded, missing, structured
from batchgen.job.readers.records import Row, Warn

_PLACE = re.compile(r"\{([^{}\n]{1,200})\}")
_STEP = re.compile(r"""\.([^.\[\]\s]+)|\[(?:"([^"]*)"|'([^']*)'|([\w -]+))\]""")
_PATH = re.compile(rf"([^.\[\]]+)((?:{_STEP.pattern})+)")
# Where Jinja or Python's formatting would have a variable: `{ name }`, `{name!r}`, `{doc.name}`.
_VARIABLE = re.compile(r"\s*([^\W\d][\w -]*?)\s*($|[!:|.\[])")


@functools.cache
def columns_named(template: str) -> tuple[str, ...]:
    """Every name that would be filled in, if a row had such a column."""
    places = _PLACE.findall(template)
    return (*places, *(path[1] for path in map(_PATH.fullmatch, places) if path))


class Template:
    """Fills in the rows of one pass. A name is a column if this row or an earlier one has it."""

    def __init__(self, text: str, warn: Warn) -> None:
        self._text, self._warn = text, warn
        self._places = list(dict.fromkeys(_PLACE.findall(text)))
        self._known: set[str] = set()  # the places that have named a column

    def fill(self, row: Mapping[str, Any]) -> str:
        lookups = {place: lookup for place in self._places if (lookup := _lookup(place, row))}
        if not self._known:
            self._warn_of_near_misses(row, lookups)
        self._known |= lookups.keys()
        if not self._known:
            raise missing("column that --template names", row, "")
        texts = {}
        for place in filter(self._known.__contains__, self._places):
            value = lookups[place]() if place in lookups else None
            if value is None:
                raise missing(f"value for {{{place}}} in --template", row, "")
            texts[place] = (
                value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            )
        # One pass, so braces inside the values stay text.
        return _PLACE.sub(lambda found: texts.get(found[1], found[0]), self._text)

    def _warn_of_near_misses(self, row: Mapping[str, Any], filled: Iterable[str]) -> None:
        for place in self._places:
            if place in filled:
                # LaTeX's \boxed{{answer}} is meant as it is written.
                if re.search(r"(?<![\w}^])" + re.escape(f"{{{{{place}}}}}"), self._text):
                    self._warn(
                        f"template {place}",
                        f"{{{{{place}}}}} in --template is filled in, and its outer braces are "
                        f"sent too. For the value alone, write {{{place}}}.",
                    )
            elif meant := _meant(place, row):
                self._warn(
                    f"template {place}",
                    f"{{{place}}} in --template names no column, so it is text. "
                    f"Did you mean {{{meant}}}?",
                )
            elif re.split(r"[.\[]", place)[0].isidentifier():
                self._warn("template", f"{{{place}}} in --template names no column, so it is text.")
        for name in re.findall(r"\{(\w+)", _PLACE.sub("", self._text)):
            if column(row, name) and f"{{{name}{{" not in self._text:
                self._warn(
                    f"template {name}", f"{{{name} in --template is not closed, so it is text."
                )


def _lookup(place: str, row: Mapping[str, Any]) -> Callable[[], Any] | None:
    """What finds the place's value, if it names a column. A column called `a.b` comes first."""
    if key := column(row, place):
        return lambda: row[key]
    if (path := _PATH.fullmatch(place)) and (root := column(row, path[1])):
        return lambda: _follow(path, row[root], isinstance(row, Row))
    return None


def _follow(path: re.Match[str], value: Any, in_table: bool) -> Any:
    reached = path[1]
    if in_table and isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        value = structured(f"{reached}, for {{{path[0]}}} in --template,", value)
    for step in _STEP.finditer(path[2]):
        key = step[step.lastindex or 0]
        is_index = isinstance(value, list) and re.fullmatch("-?[0-9]+", key)
        if is_index and -len(value) <= int(key) < len(value):
            value = value[int(key)]
        elif isinstance(value, dict) and key in value:
            value = value[key]
        else:
            lack = f"the line has no value for {{{path[0]}}} in --template"
            raise RequestError(f"{lack}: {reached} {_described(value)}")
        reached += step[0]
    return value


def _described(value: Any) -> str:
    if isinstance(value, dict):
        return f"has the keys {', '.join(map(shown, list(value)[:20])) or 'none'}"
    if isinstance(value, list):
        return f"is a list of {len(value)}"
    return "is null" if value is None else f"is {shown(value)}"


def _meant(place: str, row: Mapping[str, Any]) -> str | None:
    """The column that a place which names none was probably written for."""
    variable = _VARIABLE.match(place)
    if not variable:
        return None
    columns = {folded(name): name for name in row}
    inner = re.findall(r"[.\[]['\"]?(\w+)", place)
    for name in (variable[1], *inner):
        if close := difflib.get_close_matches(folded(name), columns, 1, 0.8):
            return columns[close[0]]
    return None
