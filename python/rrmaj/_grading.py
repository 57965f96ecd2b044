"""Extracts and grades the answers in responses from any source."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, overload

from . import _rrmaj
from ._job import JobRunner
from ._options import Kind
from ._rows import convert_value, encode_json_lines, read_rows
from ._table import Table
from .errors import InvalidArgumentError

_INPUT_COLUMNS = ("text", "gold", "kind", "options", "finish")


@dataclass(frozen=True)
class Grade:
    """The grade of one response. It is truthy if the answer is correct."""

    answer: str | None
    """The extracted answer in canonical form, if the response has one."""
    is_correct: bool | None
    """`None` without a gold answer."""

    def __bool__(self) -> bool:
        return bool(self.is_correct)


@overload
def grade(
    text: str, gold: object = None, *, kind: Kind | None = None, options: Iterable[str] | None = None
) -> Grade: ...
@overload
def grade(
    text: Iterable[Any],
    gold: Iterable[object] | None = None,
    *,
    kind: Kind | None = None,
    options: Iterable[str] | None = None,
) -> Table: ...
def grade(
    text: Any, gold: Any = None, *, kind: Kind | None = None, options: Iterable[str] | None = None
) -> Grade | Table:
    """Grades one response or many, as `rrmaj grade` does.

    Args:
        text: One response, a list of responses, or rows (a DataFrame or dicts) with `text`, `gold` and optionally
            `kind`, `options` and `finish`.
        gold: The correct answer, or a list of its aliases. For many responses, one such value for each.
        kind: The kind of answer, for rows without their own. By default, it is inferred from the gold answer.
        options: The texts of options A, B, … of a multiple-choice question, for rows without their own.

    Returns:
        A `Grade` for one response. Otherwise the rows, with `answer` and `is_correct` added.
    """
    if isinstance(text, str):
        [row] = grade([text], [gold], kind=kind, options=options)
        return Grade(row["answer"], row["is_correct"])
    rows = read_rows(text, "text", text_column="text")
    if gold is not None:
        golds = list(gold) if isinstance(gold, Iterable) and not isinstance(gold, str) else None
        if golds is None or len(golds) != len(rows):
            raise InvalidArgumentError(f"`gold` must have one value for each of the {len(rows)} responses")
        rows = [{**row, "gold": row_gold} for row, row_gold in zip(rows, golds, strict=True)]
    defaults = {
        "kind": kind,
        "options": options if options is None or isinstance(options, str) else list(options),
    }
    lines = encode_json_lines(_select_inputs(row, defaults) for row in rows)
    output: str = JobRunner(progress=False).run_job(lambda job: _rrmaj.start_grading(job, lines))
    results = map(json.loads, output.split("\n")[:-1])
    return Table(
        {**row, "answer": result["answer"], "is_correct": result["is_correct"]}
        for row, result in zip(rows, results, strict=True)
    )


def _select_inputs(row: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    inputs = {column: convert_value(row[column]) for column in _INPUT_COLUMNS if column in row}
    inputs.update({column: value for column, value in defaults.items() if inputs.get(column) is None})
    return inputs
