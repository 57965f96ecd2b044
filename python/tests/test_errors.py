"""Exceptions, warnings and keywords."""

import inspect
import pickle
import warnings
from pathlib import Path
from typing import Any

import pytest
from support import FIXTURES, QUESTION, SMALL_GRID, TEAM, build_rows

import rrmaj

SWEEP_KEYWORDS = sorted(set(inspect.signature(rrmaj.sweep).parameters) - {"progress"})
CHAT_KEYWORDS = sorted(rrmaj.ChatOptions.__annotations__)
ASK_KEYWORDS = sorted(rrmaj.AskOptions.__annotations__)


@pytest.mark.parametrize(
    ("keyword", "value"),
    [
        ("k", 0),
        ("k", -1),
        ("m", 0),
        ("m", 2**70),
        ("corrupt", 9),
        ("protocol", "unknown"),
        ("early_stop", 1.5),
        ("order", "random"),
        ("temperature", float("nan")),
        ("threads", 0),
        ("where", "no operator"),
        ("shard", (2, 2)),
        ("limit", 0),
    ],
)
def test_invalid_value_names_its_keyword_before_any_download(keyword: str, value: Any) -> None:
    with pytest.raises(rrmaj.InvalidArgumentError, match=f"`{keyword}`") as raised:
        rrmaj.sweep(output="run", model="acme/absent", **{keyword: value})
    assert raised.value.parameters[0] == keyword


@pytest.mark.parametrize("keyword", SWEEP_KEYWORDS)
def test_sweep_reads_every_keyword(keyword: str) -> None:
    options: dict[str, Any] = {"output": "run", keyword: object()}
    with pytest.raises(TypeError, match=f"`{keyword}`"):
        rrmaj.sweep(**options)


@pytest.mark.parametrize(
    ("method_name", "keyword"),
    [*(("ask", name) for name in ASK_KEYWORDS), *(("chat", name) for name in CHAT_KEYWORDS)],
)
def test_method_reads_every_keyword(lab: rrmaj.Lab, method_name: str, keyword: str) -> None:
    with pytest.raises(TypeError, match=f"`{keyword}`"):
        getattr(lab, method_name)(QUESTION, **{keyword: object()})


@pytest.mark.parametrize(
    ("keyword", "hint"),
    [("chunk", "'k'"), ("trajectories", "'m'"), ("K", "'k'"), ("atack", "'attack'"), ("seed", "Lab()")],
)
def test_unknown_keyword_has_a_hint(lab: rrmaj.Lab, keyword: str, hint: str) -> None:
    options: dict[str, Any] = {keyword: 1}
    with pytest.raises(TypeError) as raised:
        lab.ask(QUESTION, **options)
    assert hint in str(raised.value)


def test_team_conflicts_with_agents() -> None:
    with pytest.raises(rrmaj.InvalidArgumentError) as raised:
        rrmaj.Lab(team="sac", agents=3)
    assert raised.value.parameters == ("team", "agents")


@pytest.mark.parametrize("team", [[], [{"modle": "a.gguf"}], ["a.gguf"], "absent.toml"])
def test_invalid_team(team: Any) -> None:
    with pytest.raises(rrmaj.InvalidArgumentError):
        rrmaj.Lab(team=team)


def test_uncached_model_is_not_found() -> None:
    with pytest.raises(rrmaj.NotFoundError) as raised:
        rrmaj.Lab(model="acme/absent")
    assert isinstance(raised.value, FileNotFoundError)


def test_corrupted_model_is_invalid_data() -> None:
    Path("model.gguf").write_bytes(b"GGUF\x03\0\0\0")
    with pytest.raises(rrmaj.InvalidDataError):
        rrmaj.Lab(model="model.gguf")


def test_changed_settings_conflict_with_the_run(lab: rrmaj.Lab) -> None:
    lab.sweep(build_rows(1), output="run", **SMALL_GRID)
    with pytest.raises(rrmaj.ConflictError):
        rrmaj.Lab(**TEAM | {"seed": 1}).sweep(build_rows(1), output="run", **SMALL_GRID)


def test_directory_without_a_run_is_not_found() -> None:
    with pytest.raises(rrmaj.NotFoundError):
        rrmaj.load_run(FIXTURES)


@pytest.mark.parametrize("error_type", rrmaj.RrmajError.__subclasses__())
def test_exception_survives_pickling(error_type: type[rrmaj.RrmajError]) -> None:
    error = error_type("lower `k`")
    error.parameters = ("k",)
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), copy.parameters) == (error_type, "lower `k`", ("k",))


def test_warning_names_keywords_once_at_the_call_site(lab: rrmaj.Lab) -> None:
    with pytest.warns(rrmaj.RrmajWarning, match="`k` has no effect unless `protocol`") as caught:
        lab.ask(QUESTION, protocol="maj", k=5, m=1)
    assert [warning.filename for warning in caught] == [__file__]


def test_warning_can_be_an_error(lab: rrmaj.Lab) -> None:
    with warnings.catch_warnings(), pytest.raises(rrmaj.RrmajWarning):
        warnings.simplefilter("error")
        lab.ask(QUESTION, protocol="maj", k=5, m=1)
