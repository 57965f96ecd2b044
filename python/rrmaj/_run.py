"""Run directories."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, get_args

from . import _rrmaj
from ._job import JobRunner
from ._options import StrPath
from ._table import Table, rename_chunk_column
from .errors import InvalidArgumentError

if TYPE_CHECKING:
    import pandas

TableName: TypeAlias = Literal["cells", "answers", "trajectories", "questions"]


class Run:
    """A scored run directory, from `sweep` or `load_run`. All tables but `cells` are read on first use."""

    def __init__(self, directory: Path, native_run: _rrmaj.Run, overview_json: str) -> None:
        manifest, summary, cells = json.loads(overview_json)
        self.directory = directory
        self.manifest: dict[str, Any] = manifest
        """The contents of `run.json`."""
        self.summary: dict[str, Any] = summary
        """The contents of `summary.json`."""
        self.cells = Table(map(rename_chunk_column, cells))
        """One row per cell, with the columns of `summary.csv`."""
        self._native_run = native_run

    @property
    def findings(self) -> list[str]:
        """The report's conclusions, with the main one first."""
        return list(self.summary["findings"])

    @functools.cached_property
    def answers(self) -> Table:
        """One row per finished question and cell, with the columns of `answers.csv`."""
        return _read_table(self._native_run.start_reading_answers)

    @functools.cached_property
    def trajectories(self) -> Table:
        """One row per record, with the fields of `trajectories.jsonl` and `correct`."""
        return _read_table(self._native_run.start_reading_trajectories)

    @functools.cached_property
    def questions(self) -> Table:
        """One row per question, with the fields of `questions.jsonl`."""
        return _read_table(self._native_run.start_reading_questions)

    def to_pandas(self, table: TableName = "cells") -> pandas.DataFrame:
        """Returns one of the tables as a DataFrame."""
        if table not in get_args(TableName):
            raise InvalidArgumentError(f"`table` must be one of {get_args(TableName)}, got {table!r}")
        rows: Table = getattr(self, table)
        return rows.to_pandas()

    def write_report(self) -> Path:
        """Rewrites the summaries, figures and `report.html`, as `rrmaj report` does. Returns the report's path."""
        return Path(JobRunner(progress=False).run_job(self._native_run.start_writing_report))

    def __reduce__(self) -> tuple[Callable[[Path], Run], tuple[Path]]:
        """A worker process can return a run. It is read from its directory again."""
        return load_run, (self.directory,)

    def __repr__(self) -> str:
        counts = f"{self.summary['questions']} finished questions, {len(self.cells)} cells"
        return "\n  ".join([f"<Run {str(self.directory)!r}: {counts}", *self.findings]) + ">"


def load_run(directory: StrPath) -> Run:
    """Reads and rescores a run directory, without loading a model or writing a file. The run may be unfinished."""
    path = resolve_directory(directory, "directory")
    return Run(path, *JobRunner(progress=False).run_job(lambda job: _rrmaj.Run.start_loading(job, path)))


def merge_runs(directories: Iterable[StrPath], *, output: StrPath) -> Run:
    """Adds runs, such as the shards of a sweep, to the run directory `output`, and writes its report."""
    if isinstance(directories, str):
        directories = [directories]
    paths = [resolve_directory(directory, "directories") for directory in directories]
    output_path = resolve_directory(output, "output")
    JobRunner(progress=False).run_job(lambda job: _rrmaj.Run.start_merging(job, paths, output_path))
    return load_run(output_path)


def resolve_directory(directory: StrPath, parameter: str) -> Path:
    """An absolute path, which stays valid if the working directory changes."""
    if directory == "":
        raise InvalidArgumentError(f"`{parameter}` must not be empty")
    try:
        return Path(directory).expanduser().absolute()
    except TypeError:
        raise TypeError(f"`{parameter}` must be a str or a path, got {type(directory).__name__}") from None


def _read_table(start_job: Callable[[_rrmaj.Job], None]) -> Table:
    return Table(rename_chunk_column(json.loads(row)) for row in JobRunner(progress=False).run_job(start_job))
