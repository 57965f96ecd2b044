"""`grade`."""

from fractions import Fraction

import numpy
import pandas
import pytest

import rrmaj


@pytest.mark.parametrize(
    ("text", "gold", "expected"),
    [
        ("The answer is 1,200.", 1200, rrmaj.Grade("1200", True)),
        ("The answer is 7.", numpy.int64(8), rrmaj.Grade("7", False)),
        ("The answer is 7.", None, rrmaj.Grade("7", None)),
        ("The answer is 0.5.", Fraction(1, 2), rrmaj.Grade("0.5", True)),
        ("The answer is the UK.", ["Britain", "UK"], rrmaj.Grade("uk", True)),
        ("Line\u2028break\nThe answer is 3.", "3", rrmaj.Grade("3", True)),
        ("", 3, rrmaj.Grade(None, False)),
    ],
)
def test_one_response(text: str, gold: object, expected: rrmaj.Grade) -> None:
    assert rrmaj.grade(text, gold) == expected


def test_incorrect_grade_is_falsy() -> None:
    assert not rrmaj.grade("The answer is 2.", 3)


def test_options_map_text_to_a_letter() -> None:
    assert rrmaj.grade("The answer is oak.", "B", options=["elm", "oak"]) == rrmaj.Grade("B", True)


def test_list_of_responses() -> None:
    rows = rrmaj.grade(["The answer is 1.", "The answer is 2."], [1, 3])
    assert [row["is_correct"] for row in rows] == [True, False]


def test_data_frame_keeps_its_other_columns() -> None:
    frame = pandas.DataFrame(
        {"text": [r"\boxed{2k}", "2k"], "gold": 2000, "kind": [None, "number"], "seed": [5, 6]}
    )
    graded = rrmaj.grade(frame, kind="math").to_pandas()
    assert graded[["seed", "is_correct"]].to_dict("list") == {"seed": [5, 6], "is_correct": [False, True]}


def test_no_responses_give_an_empty_table() -> None:
    assert rrmaj.grade([]) == []


def test_gold_count_must_match() -> None:
    with pytest.raises(rrmaj.InvalidArgumentError):
        rrmaj.grade(["1", "2"], [1])


def test_row_without_gold_is_invalid() -> None:
    with pytest.raises(rrmaj.InvalidDataError, match="line 2"):
        rrmaj.grade([{"text": "1", "gold": 1}, {"text": "2"}])
