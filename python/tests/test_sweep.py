"""`sweep`, its datasets, and `load_run`."""

import csv
import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy
import pandas
import pytest
from support import FIXTURES, IDENTICAL_TEAM, MODEL, SMALL_GRID, build_rows, list_generations

import rrmaj


@pytest.mark.skipif("RRMAJ_BINARY" not in os.environ, reason="RRMAJ_BINARY does not name the program")
def test_defaults_and_records_equal_those_of_the_program() -> None:
    flags = ["--shots=0", "--max-tokens=12", "--threads=1", "--limit=1", "-M1"]
    subprocess.run([os.environ["RRMAJ_BINARY"], "sweep", "-m", MODEL, "-o", "program", *flags], check=True)
    with pytest.warns(rrmaj.RrmajWarning):
        actual = rrmaj.sweep(output="python", limit=1, m=1, **IDENTICAL_TEAM)
    expected = rrmaj.load_run("program")
    assert actual.manifest == expected.manifest
    assert list_generations(actual) == list_generations(expected)


@pytest.mark.parametrize("form", ["frame", "indexed frame", "columns", "generator", "path"])
def test_every_form_of_a_dataset_gives_the_same_questions(lab: rrmaj.Lab, form: str) -> None:
    rows = build_rows(2)
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    forms: dict[str, Any] = {
        "frame": pandas.DataFrame(rows),
        "indexed frame": pandas.DataFrame(rows).set_index("id"),
        "columns": {column: numpy.array([row[column] for row in rows]) for column in rows[0]},
        "generator": iter(rows),
        "path": Path("rows.jsonl"),
    }
    questions = lab.sweep(forms[form], output=Path("run"), **SMALL_GRID).questions
    assert [(row["id"], row["text"], row["gold"]) for row in questions] == [
        ("q0", "0 + 3?", "3"),
        ("q1", "1 + 3?", "4"),
    ]


@pytest.mark.parametrize("dtype", ["float32", "Float64", "object"])
def test_missing_value_is_no_gold(lab: rrmaj.Lab, dtype: str) -> None:
    frame = pandas.DataFrame(
        {"question": ["1 / 10?", "Why?"], "answer": pandas.Series([0.1, None], dtype=dtype)}
    )
    with pytest.warns(rrmaj.RrmajWarning):
        run = lab.sweep(frame, output="run", **SMALL_GRID)
    assert [row["gold"] for row in run.questions] == ["0.1", None]


def test_list_of_strings_is_a_dataset_without_gold(lab: rrmaj.Lab) -> None:
    with pytest.warns(rrmaj.RrmajWarning, match="no gold answer"):
        run = lab.sweep(["1 + 1?", "2 + 2?"], output="run", **SMALL_GRID)
    assert [row["correct"] for row in run.trajectories] == [None, None]


def test_selection_keywords_apply_to_rows_in_memory(lab: rrmaj.Lab) -> None:
    run = lab.sweep(
        build_rows(8), output="run", protocol="maj", m=1, where="answer>4", offset=1, shard=(1, 2)
    )
    assert [row["id"] for row in run.questions] == ["q4", "q6"]


@pytest.mark.parametrize("data", [[], [{"question": None, "answer": 1}], {"question": "1 + 1?"}, ["\ud800"]])
def test_invalid_rows_create_no_run(lab: rrmaj.Lab, data: Any) -> None:
    with pytest.raises(rrmaj.InvalidDataError):
        lab.sweep(data, output="run", **SMALL_GRID)
    assert not Path("run").exists()


def test_default_team_has_an_agent_for_each_context() -> None:
    rows = [{"question": "1 + 1?", "answer": 2, "passages": list("abcdef")}]
    run = rrmaj.sweep(
        rows, output="run", protocol="maj", m=1, corrupt=0, context_column="passages", **IDENTICAL_TEAM
    )
    assert len(run.manifest["settings"]["team"]) == 6


def test_extended_run_equals_a_single_sweep(lab: rrmaj.Lab) -> None:
    lab.sweep(build_rows(1), output="extended", **SMALL_GRID)
    extended = lab.sweep(build_rows(3), output="extended", **SMALL_GRID)
    assert list_generations(extended) == list_generations(
        lab.sweep(build_rows(3), output="single", **SMALL_GRID)
    )


def test_merged_shards_equal_a_single_sweep(lab: rrmaj.Lab) -> None:
    for index in range(2):
        lab.sweep(build_rows(3), output=f"shard-{index}", **SMALL_GRID | {"shard": (index, 2)})
    merged = rrmaj.merge_runs(Path().glob("shard-*"), output="merged")
    assert list_generations(merged) == list_generations(
        lab.sweep(build_rows(3), output="single", **SMALL_GRID)
    )


def test_merge_needs_a_run() -> None:
    with pytest.raises(rrmaj.InvalidArgumentError):
        rrmaj.merge_runs([], output="merged")


def test_loaded_run_equals_the_result_of_the_sweep(lab: rrmaj.Lab) -> None:
    expected = lab.sweep(build_rows(2), output="run", **SMALL_GRID)
    assert (
        rrmaj.load_run("run").summary == expected.summary == json.loads(Path("run/summary.json").read_text())
    )
    assert pickle.loads(pickle.dumps(expected)).cells == expected.cells


@pytest.mark.parametrize(("table", "file_name"), [("cells", "summary.csv"), ("answers", "answers.csv")])
def test_data_frame_has_the_shape_of_the_csv_file(table: Any, file_name: str) -> None:
    run = rrmaj.load_run(shutil.copytree(FIXTURES / "run-format-1", "run"))
    assert run.write_report() == Path("run/report.html").absolute()
    with Path("run", file_name).open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    frame = run.to_pandas(table)
    assert list(frame.columns) == ["k" if column == "chunk" else column for column in header]
    assert len(frame) == len(rows)


def test_answers_agree_with_the_cell_accuracy() -> None:
    run = rrmaj.load_run(FIXTURES / "run-format-1")
    accuracy = run.to_pandas("answers").groupby("cell", sort=False)["credit"].mean()
    assert list(accuracy) == pytest.approx(list(run.to_pandas()["accuracy"]))


def test_tables_do_not_escape_text(lab: rrmaj.Lab) -> None:
    run = lab.sweep([{"id": "007", "question": "=1+1", "answer": 2}], output="run", **SMALL_GRID)
    assert (run.answers[0]["id"], run.answers[0]["question"]) == ("007", "=1+1")


def test_trajectories_are_graded_from_their_text(lab: rrmaj.Lab) -> None:
    lab.sweep(build_rows(1), output="run", **SMALL_GRID)
    path, text = Path("run/trajectories.jsonl"), "The answer is 3."
    turns = [{"agent": 0, "start": 0, "end": len(text), "tokens": 5}]
    record = {**json.loads(path.read_text()), "text": text, "turns": turns, "tokens": 5, "finish": "stop"}
    path.write_text(json.dumps(record))
    [row] = rrmaj.load_run("run").trajectories
    assert (row["answer"], row["correct"]) == ("3", True)


def test_load_run_writes_no_file() -> None:
    directory = Path(shutil.copytree(FIXTURES / "run-format-1", "run"))
    expected = {path: path.read_bytes() for path in directory.iterdir()}
    assert rrmaj.load_run(directory).trajectories
    assert {path: path.read_bytes() for path in directory.iterdir()} == expected


def test_only_to_pandas_needs_pandas(monkeypatch: pytest.MonkeyPatch, lab: rrmaj.Lab) -> None:
    monkeypatch.setitem(sys.modules, "pandas", None)
    run = lab.sweep(build_rows(1), output="run", **SMALL_GRID)
    with pytest.raises(ModuleNotFoundError, match="pip install pandas"):
        run.to_pandas()
