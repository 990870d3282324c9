"""The examples, run as their users run them. test_plugins.py has the two plugins."""

import csv
import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import jsonschema
import pandas as pd
import pytest

import scripted
from batchgen.formats.formulas import unguarded

EXAMPLES = Path(__file__).parent.parent / "examples"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def script(checkpoint, tmp_path):
    """script(name, *arguments, **environment) runs it elsewhere, with this checkout's batchgen."""
    command = tmp_path / "batchgen"
    command.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m batchgen "$@"\n')
    command.chmod(0o755)

    def call(name, *arguments, **variables):
        environment = os.environ | {
            "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": os.pathsep.join(sys.path),
            "MODEL": str(checkpoint()),
        }
        options = dict(env=environment | variables, cwd=tmp_path, capture_output=True, text=True)
        return subprocess.run([EXAMPLES / name, *arguments], **options)

    return call


def few_shot(model, monkeypatch, capsys):
    monkeypatch.setenv("MODEL", str(model))
    runpy.run_path(str(EXAMPLES / "few-shot/evaluate.py"))
    *mistakes, last = capsys.readouterr().out.splitlines()
    right = int(re.fullmatch(r"Accuracy: (\d+) of 24 \(\d+%\)", last)[1])
    assert right + len(mistakes) == 24
    return right


def test_few_shot_evaluation(checkpoint, monkeypatch, capsys):
    assert few_shot(checkpoint(), monkeypatch, capsys) < 10  # The weights are random.


def extracted(done):
    assert done.returncode == 0, done.stderr
    objects = [json.loads(line) for line in done.stdout.splitlines()]
    assert [found.pop("id") for found in objects] == [f"A-{n}" for n in range(101, 107)]
    for found in objects:
        jsonschema.validate(found, json.loads((EXAMPLES / "extract/schema.json").read_text()))
    return objects


def test_extraction(script):
    extracted(script("extract/extract.sh"))


def test_extraction_names_an_output_that_was_cut_off():
    line = {"id": "x", "error": None, "outputs": [{"text": '{"it', "finish_reason": "length"}]}
    command = [sys.executable, EXAMPLES / "extract/objects.py"]
    done = subprocess.run(command, input=json.dumps(line), capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (3, "") and "x: cut off" in done.stderr


def test_tool_calls_are_scored(run, tmp_path):
    folder, model = EXAMPLES / "tool-calls", scripted.save("qwen2.5", tmp_path / "model")
    flags = ("--model", model, "--tools", f"@{folder / 'tools.json'}", "--max-tokens", 1)
    _, results, _ = run((folder / "cases.jsonl").read_bytes(), *flags)

    def scored():
        lines = "".join(json.dumps(result) + "\n" for result in results)
        command = [sys.executable, folder / "score.py"]
        return subprocess.run(command, input=lines, capture_output=True, text=True).stdout

    assert scored().endswith("Accuracy: 2 of 9 (22%)\n")  # Two cases want no call.
    for result in results:
        result["outputs"][0]["tool_calls"] = result["metadata"]["expected"][::-1]
    results[0]["outputs"][0]["tool_calls"] *= 2
    results[-1]["outputs"][0]["warning"] = "unparsed_tool_call"
    assert [line.split(":")[0] for line in scored().splitlines()] == [
        "weather",
        "no-tool",
        "Accuracy",
    ]
    results[1]["error"] = {"code": "unsupported"}
    assert scored() == ""


@pytest.mark.slow
def test_tool_calls_on_a_real_model(script):
    done = script("tool-calls/evaluate.sh", MODEL="")
    assert done.returncode == 0, done.stderr
    assert int(re.search(r"Accuracy: (\d+) of 9", done.stdout)[1]) >= 6


@pytest.mark.slow
def test_answers_are_judged(script, tmp_path):
    done = script("judge/judge.sh")
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    questions = pd.read_csv(EXAMPLES / "judge/questions.csv", dtype=str)
    answers = pd.read_parquet(tmp_path / "answers.parquet")
    with open(tmp_path / "verdicts.csv", newline="") as file:
        verdicts = list(csv.DictReader(file))
    assert [{name: row[name] for name in questions} for row in verdicts] == questions.to_dict(
        "records"
    )
    assert [unguarded(row["response"]) for row in verdicts] == answers["response"].tolist()
    for row in verdicts:
        chances = {one["text"]: one["probability"] for one in json.loads(row["choices"])}
        assert chances.keys() == {"Yes", "No"} and row["choice"] == max(chances, key=chances.get)


@pytest.mark.slow
def test_the_golden_job_fails_on_the_result_that_moved(script, tmp_path):
    golden = tmp_path / "golden.jsonl"
    assert script("golden/check.sh", "--update", GOLDEN=str(golden)).returncode == 0
    lines = [json.loads(line) for line in golden.read_text().splitlines()]
    lines[-1]["score"]["logprob"] -= 1e-5
    golden.write_text("".join(json.dumps(line) + "\n" for line in lines))
    done = script("golden/check.sh", GOLDEN=str(golden))
    assert done.returncode == 1 and done.stdout.startswith("id 'score'")
    assert "Different: 1 of 4" in done.stdout
    assert script("golden/check.sh", "--updat").returncode == 2


@pytest.mark.slow
def test_bfloat16_is_near_float32_but_not_the_same(script):
    done = script("check-bfloat16.sh")
    assert done.returncode == 0, done.stdout + done.stderr
    assert 1e-4 < float(re.search(r"logprob gap: (?:at least )?([\d.]+)", done.stdout)[1]) < 0.5


def test_the_workflow_and_the_list_name_what_exists():
    command = (EXAMPLES / "golden/workflow.yml").read_text().split()[-1]
    assert os.access(EXAMPLES.parent / command, os.X_OK)
    linked = set(re.findall(r"\]\(([^)/.][^)/]*)", (EXAMPLES / "README.md").read_text()))
    assert linked == {path.name for path in EXAMPLES.glob("[!._]*")} - {"README.md"}


@pytest.mark.slow
def test_the_smoke_job(script):
    assert "The smoke job passed." in script("smoke.sh").stdout


@pytest.mark.slow
def test_the_examples_on_a_real_model(script, monkeypatch, capsys):
    assert few_shot(SMOL, monkeypatch, capsys) >= 10  # Guessing gets 6.
    objects = extracted(script("extract/extract.sh", MODEL=SMOL))
    assert objects[0] == {"item": "lamps", "quantity": 3, "city": "Lisbon"}
    done = script("golden/check.sh", MODEL=SMOL)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def program_rows(cli):
    """program_rows(name, input, model) is the output of one of the programs, on real weights."""

    def call(name, rows="questions.jsonl", model=SMOL):
        source = EXAMPLES / "programs" / name
        assert len(source.read_text().splitlines()) < 30
        flags = ["--model", model, "--dtype", "float32", "--program", source]
        status, out, err = cli("run", *flags, "-i", source.with_name(rows))
        assert status == 0, out + err
        return [json.loads(line) for line in out.splitlines()]

    return call


@pytest.mark.slow
def test_two_turns_and_a_judge(program_rows):
    france, japan = program_rows("judged_turns.py")
    assert "Paris" in france["first"] and "Rome" in france["second"]
    assert "Tokyo" in japan["first"] and "Beijing" in japan["second"]
    assert 0 < france["p_correct"] < 1


@pytest.mark.slow
def test_retrying_until_a_check_passes(program_rows):
    france, japan = program_rows("retry.py")
    assert "Paris" in france["answer"] and "Tokyo" in japan["answer"]


@pytest.mark.slow
def test_a_majority_vote(program_rows):
    rows = program_rows("vote.py")
    assert [row["answer"] for row in rows] == ["Paris", "Tokyo"]
    assert all(3 <= row["votes"] <= 5 for row in rows)


@pytest.mark.slow
def test_a_loop_of_tool_calls(program_rows):
    lamp, chair = program_rows("tool_loop.py", "stock.jsonl", "ibm-granite/granite-4.0-350m")
    assert "17" in lamp["answer"] and "342" in chair["answer"]
    assert lamp["tool_rounds"] == chair["tool_rounds"] == 1
