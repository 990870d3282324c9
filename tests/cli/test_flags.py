"""Help, `--config`, repeated flags, and what a shell does to a command."""

import json
import os
import re
import shlex
import subprocess

import pytest
import typer

from batchgen.cli.app import app
from harness import program

COMMANDS = typer.main.get_command(app).commands


@pytest.fixture
def parsed(tmp_path):
    """parsed(yaml, *arguments) gives the values that `run` would get."""

    def call(text, *arguments):
        (tmp_path / "job.yaml").write_text(text)
        arguments = [*arguments, "--config", str(tmp_path / "job.yaml")]
        return COMMANDS["run"].make_context("run", arguments).params

    return call


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_every_flag_and_no_python_types(cli, name):
    status, out, _ = cli(name, "--help")
    assert status == 0 and not re.search(r"<(str|int|float|path|list)|\[x>|list\[|None", out)
    assert not re.search(r"Default:\s+[(\[]", out)
    for one in COMMANDS[name].params:
        assert one.param_type_name == "argument" or one.hidden or one.opts[0] in out


def test_the_help_of_run_has_sections_and_examples_that_parse(cli):
    out = cli("run", "--help")[1]
    sections = dict(re.findall(r"^(\w[\w ]+):\n((?:  .*\n)+)", out, re.MULTILINE))
    for title, flag in [("Input", "--limit"), ("Sampling", "--top-p"), ("Engine", "--enforce")]:
        assert flag in sections[title]
    examples = sections["Examples"].replace("\\\n", "").splitlines()
    assert len(examples) > 2
    for example in (line for line in examples if "--config" not in line):
        assert COMMANDS["run"].make_context("run", shlex.split(example)[2:]).params["model"]


def test_check_takes_the_command_of_run(cli, checkpoint, tmp_path):
    run, check = ({o for one in COMMANDS[n].params for o in one.opts} for n in ("run", "check"))
    assert run <= check
    flags = ["--model", checkpoint(), "--prompt", "a", "-o", tmp_path / "out.jsonl", "--seed", 5]
    flags += ["--device", "cuda", "--attention-backend", "flash", "--dtype", "bf16", "-dp", 8]
    flags += ["--summary", tmp_path / "summary", "--deterministic", "--shard", "1/2", "-tp", 8]
    flags += ["--cpu-offload-gb", 4]
    status, _, err = cli("check", *flags)
    assert status == 0 and "Checked 1 request" in err and not list(tmp_path.iterdir())
    for wrong in (["--dtype", "int8"], ["--shard", "2/2"], ["--top-p", 2], ["-tp", 0]):
        assert cli("check", *flags, *wrong)[0] == 2


def test_a_config_gives_each_flag_the_text_that_was_written(parsed):
    values = parsed(
        """\ufeff
        model: m
        revision: 0123
        max_tokens: 7
        temperature: 1e-1
        stop: [no, "\\n", 1.10]
        prompt: alone
        chat: yes
        top-k:
        no-enable-prefix-caching: true
        chat-template-kwargs: {enable_thinking: False, date_string: 2024-01-01, n: 3, s: "3"}
        structured-outputs:
          choice: [yes, no]
        """
    )
    expected = dict(model="m", revision="0123", max_tokens=7, temperature=0.1, chat=True)
    assert values.items() >= (expected | dict(enable_prefix_caching=False, top_k=None)).items()
    assert [*values["stop"], *values["prompt"]] == ["no", "\n", "1.10", "alone"]
    variables = dict(enable_thinking=False, date_string="2024-01-01", n=3, s="3")
    assert json.loads(values["chat_template_kwargs"]) == variables
    assert json.loads(values["structured_outputs"]) == {"choice": ["yes", "no"]}


def test_the_command_line_wins_and_then_the_later_file(parsed, tmp_path):
    (tmp_path / "base.yaml").write_text("model: base\nseed: 1\ntop-k: 1")
    flags = ["--top-k", "3", "--stop", "c", "--config", str(tmp_path / "base.yaml")]
    values = parsed("seed: 2\ntop-k: 2\nstop: [a, b]", *flags)
    assert [values[name] for name in ("model", "seed", "top_k")] == ["base", 2, 3]
    assert list(values["stop"]) == ["c"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("max-token: 3", "Did you mean max-tokens?"),
        ("- a", "a flag's name and its value"),
        ("seed: 1\n\tchat: true", "line 2 of"),
        ("stop: a\nstop: b", "given twice: write a list"),
        ("template: {question}", "put quotes"),
        ("chat: maybe", "true or false"),
        ("max-tokens: many", "--max-tokens"),
        ("config: other.yaml", "not a flag that a file can give"),
        ("json-schema: &a [*a]", "recursion"),
        (None, "cannot read"),
    ],
)
def test_a_wrong_config(cli, tmp_path, text, cause):
    if text:
        (tmp_path / "job.yaml").write_text(text)
    status, _, err = cli("run", "--model", "m", "--prompt", "a", "--config", tmp_path / "job.yaml")
    assert status == 2 and cause in err


@pytest.mark.parametrize("flag", ["--template", "--json-schema"])
def test_no_repeated_flag_loses_a_file(cli, flag):
    status, _, err = cli("run", "--model", "m", "--prompt", "a", flag, "@a", flag, "@b")
    assert status == 2 and "'@a' and '@b'" in err


def test_two_outputs_are_refused(run, tmp_path):
    status, _, err = run(['"a"'], "-o", tmp_path / "a", "-o", tmp_path / "b")
    assert status == 2 and "takes one file" in err and not (tmp_path / "b").exists()


@pytest.mark.parametrize(
    ("flag", "text"),
    [("--stop", r"\ndef"), ("--choice", r"\t"), ("--template", r"Q: {q}\nanswer:")],
)
def test_an_escape_that_the_shell_left_alone_is_refused(run, flag, text):
    status, _, err = run([{"q": "a"}], flag, text)
    assert status == 2 and f"write $'{text}' in the shell" in err


def test_backslashes_that_are_meant(run, tmp_path):
    (tmp_path / "system").write_text(r"Write \n for a newline.")
    summary = ["--summary", tmp_path / "summary"]
    assert run(['"a"'], "--stop", "\ndef", "--system", r"Is \nu \neq \text{0}?")[0] == 0
    assert run(None, "--stop", r"\\n", "--system", f"@{tmp_path / 'system'}", *summary)[0] == 0
    settings = json.loads((tmp_path / "summary").read_text())["settings"]
    assert (settings["--stop"], settings["--system"]) == ([r"\n"], r"Write \n for a newline.")


def test_sampling_flags_need_a_temperature(run):
    status, lines, err = run(['"a"'], "--n", 3, "--top-p", 0.9)
    assert (status, lines) == (2, []) and "add --temperature" in err
    assert run(None, "--n", 3, "--temperature", 0)[0] == run(None, "--top-k", 1)[0] == 0
    status, (warm, cold), _ = run([{"prompt": "a", "temperature": 1}, '"a"'], "--n", 3)
    assert status == 3 and len({output["text"] for output in warm["outputs"]}) == 3
    assert "without a temperature" in cold["error"]["message"]


def test_escape_codes_stay_text(cli, run, checkpoint, tmp_path):
    code = "\x1b]0;title\x07\x9b2J"
    schema = {"$ref": code}
    line = {"prompt": "a", "structured_outputs": {"json": schema}}
    said = [
        run([line])[2],
        run(['"a"'], "--json-schema", json.dumps(schema))[2],
        run(['"a"'], "-o", tmp_path / code / "out")[2],
    ]
    run([line])
    said.append(cli("check", tmp_path / "in.jsonl", "--model", checkpoint())[1])
    for text in said:
        assert "title" in text and not set(text) & set("\x1b\x07\x9b")


@pytest.mark.parametrize("streams", [pytest.param("unread", marks=pytest.mark.slow), "closed"])
def test_a_job_needs_nobody_to_listen(checkpoint, tmp_path, streams):
    (tmp_path / "in").write_text('"a"\n{\n')
    flags = ["--model", checkpoint(), "--device", "cpu", "--max-tokens", 2, "-i", tmp_path / "in"]
    options = dict(stderr=subprocess.STDOUT)
    if streams == "closed":
        options["preexec_fn"] = lambda: os.closerange(0, 3)
    else:
        flags += ["--summary", "-"]
    with program("run", *flags, "-o", tmp_path / "out", **options) as child:
        child.stdout.close()
    assert child.returncode == 3
    for name, lines in (("out", 2), ("out.journal", 1)):
        assert len([*map(json.loads, (tmp_path / name).read_text().splitlines())]) == lines
