"""A field is declared once. Its check, its flag and its keyword follow from the declaration."""

import dataclasses
import inspect
import math
import re
from pathlib import Path
from typing import Annotated, Literal

import numpy
import pytest
import torch
import typer
from msgspec import Meta

from batchgen import LLM, SamplingParams
from batchgen.cli import flags
from batchgen.cli.command import Command, flags_of, with_flags
from batchgen.formats.readers.records import Record
from batchgen.job.request_parser import RequestParser
from batchgen.job.rows import Rows
from batchgen.protocol.options import Options
from batchgen.protocol.schema import ENGINE, MODEL, Flag, check_fields


@dataclasses.dataclass(kw_only=True)
class Pooling:
    dimensions: Annotated[int | None, Meta(ge=1), Flag(MODEL, "Keep N dimensions.")] = None
    pooler: Annotated[Literal["mean", "last"], Flag(MODEL, "How to pool.", "NAME")] = "last"
    normalize: Annotated[bool, Flag(MODEL, "Scale to length 1.", negatable=True)] = True
    threads: Annotated[int, Flag(ENGINE, "Not for this command.")] = 1

    def __post_init__(self):
        check_fields(self)


def test_a_declared_field_has_a_flag_a_config_key_and_a_check(tmp_path, capsys):
    made = []

    @with_flags(flags_of(Pooling, MODEL))
    def embed(config: flags.Config = None, **values):
        made.append(Pooling(**values))

    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command(cls=Command)(embed)
    (tmp_path / "job.yaml").write_text("pooler: mean\ndimensions: 3")
    arguments = ["--config", str(tmp_path / "job.yaml"), "--dimensions", "8", "--no-normalize"]
    app(arguments, standalone_mode=False)
    assert made == [Pooling(dimensions=8, pooler="mean", normalize=False)]
    with pytest.raises(ValueError, match="dimensions must be at least 1, not 0"):
        app(["--dimensions", "0"], standalone_mode=False)
    app(["--help"], standalone_mode=False)
    shown = capsys.readouterr().out
    assert "How to pool. Default: last." in shown and "--threads" not in shown


def test_signatures_name_every_keyword():
    keywords = inspect.signature(LLM).parameters
    options = {field.name for field in dataclasses.fields(Options)} - {"defaults"}
    for_images = {"allowed_local_media_path", "allowed_media_domains", "pdf_dpi"}
    assert keywords.keys() == options | for_images
    defaults = [keywords[name].default for name in ("dtype", "lora", "gpu_memory_utilization")]
    assert defaults == ["auto", None, 0.9]
    assert {"tools", "chat_template"} < inspect.signature(LLM.chat).parameters.keys()
    assert list(inspect.signature(SamplingParams).parameters) == list(vars(SamplingParams()))


def test_values_take_their_standard_form():
    params = SamplingParams(max_tokens=5.0, top_p=1, n=numpy.int64(2), stop_token_ids=[1.0, 2])
    assert repr([params.max_tokens, params.top_p, params.n]) == "[5, 1.0, 2]"
    assert repr(params.stop_token_ids) == "(1, 2)"
    options = Options(model=Path("m"), dtype=torch.half, device=torch.device("cpu"), lora=Path("a"))
    assert (options.model, options.dtype, options.device) == ("m", "float16", "cpu")
    assert options.lora == {"": "a"}


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("max_tokens", True, "max_tokens must be an integer, not True"),
        ("max_tokens", 2**64, "max_tokens must be at most"),
        ("temperature", 10**400, "temperature must be at most"),
        ("temperature", math.nan, "temperature must be at least 0, not nan"),
        ("stop_token_ids", [1, True], "an id in stop_token_ids must be an integer, not True"),
        ("gpu_memory_utilization", 0, "--gpu-memory-utilization must be above 0, not 0"),
        ("truncate", "\ud800", "--truncate must be one of left, right; not"),
        ("enforce_eager", None, "--enforce-eager must be true or false, not None"),
        ("chat_template_kwargs", [], "--chat-template-kwargs must be a JSON object, not []"),
    ],
)
def test_an_error_names_the_field_the_value_and_what_is_wanted(name, value, message):
    valid = Options(model="m") if message.startswith("--") else SamplingParams()
    with pytest.raises(ValueError, match=re.escape(message)):
        dataclasses.replace(valid, **{name: value})


def test_lines_without_options_share_their_params():
    lines = [{"prompt": "a"}, {"prompt": "b", "label": 1}, {"prompt": "c", "max_tokens": 2}]
    parse = RequestParser(Rows())
    first, second, third = (parse(Record.holding(1, line)).params for line in lines)
    assert first is second and first == SamplingParams() and third.max_tokens == 2
