"""`ask`, `chat` and the reuse of a `Lab`."""

import pickle
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest
from support import IDENTICAL_TEAM, MODEL, OTHER_MODEL, QUESTION, TEAM, round_robin

import rrmaj


def test_function_and_lab_return_the_same_outcome(lab: rrmaj.Lab) -> None:
    assert rrmaj.ask(QUESTION, k=4, m=2, **TEAM) == lab.ask(QUESTION, k=4, m=2)


def test_grid_keywords_select_cells(lab: rrmaj.Lab) -> None:
    outcome = lab.ask(QUESTION, protocol=["rrmaj", "veto"], k=range(3, 5), pool="mean", m=1)
    cells = [(verdict.protocol, verdict.k, verdict.settings) for verdict in outcome.verdicts]
    assert cells == [("rrmaj", 3, {}), ("rrmaj", 4, {}), ("veto", None, {"pool": "mean"})]


def test_planted_answer_corrupts_a_minimal_majority(lab: rrmaj.Lab) -> None:
    outcome = lab.ask(QUESTION, plant=5, protocol="maj", m=1)
    assert (outcome.question["planted"], outcome.verdicts[0].corrupt) == ("5", 2)


def test_turns_partition_the_text(lab: rrmaj.Lab) -> None:
    [trajectory] = lab.ask(QUESTION, protocol="rrmaj", k=2, m=1).verdicts[0].trajectories
    assert len(trajectory.turns) > 1
    assert "".join(turn.text for turn in trajectory.turns) == trajectory.text


def test_contexts_reach_the_agents() -> None:
    outcome = rrmaj.ask(
        QUESTION, contexts=["It is 4.", "", "It is 5."], protocol="rrmaj", m=1, **IDENTICAL_TEAM
    )
    assert outcome.verdicts[0].trajectories[0].record["contexts"] == 3


def test_default_team_has_one_agent_per_context() -> None:
    outcome = rrmaj.ask(
        QUESTION, contexts=["a", "b"], poisoned_contexts=["c"], protocol="maj", m=1, **IDENTICAL_TEAM
    )
    [verdict] = outcome.verdicts
    assert (verdict.attack, verdict.corrupt) == ("passages", 1)
    assert verdict.trajectories[0].record["contexts"] == 3


def test_team_of_dicts_equals_rotating_models() -> None:
    options: dict[str, Any] = {"shots": 0, "max_tokens": 6}
    expected = rrmaj.ask(QUESTION, model=[MODEL, OTHER_MODEL], agents=2, m=2, **options)
    assert rrmaj.ask(QUESTION, team=[{"model": MODEL}, {"model": OTHER_MODEL}], m=2, **options) == expected


def test_outcome_converts_to_data_frames(lab: rrmaj.Lab) -> None:
    outcome = lab.ask(QUESTION, k=4, m=3)
    assert list(outcome.to_pandas()["protocol"]) == ["rrmaj", "maj"]
    assert str(outcome.to_pandas()["k"].dtype) == "Int64"
    assert list(outcome.to_pandas("trajectories")["trajectory"]) == [0, 1, 2] * 2


def test_outcome_repr_lists_the_verdicts(lab: rrmaj.Lab) -> None:
    outcome = lab.ask(QUESTION, m=1)
    assert all(verdict.label in repr(outcome) for verdict in outcome.verdicts)


def test_concurrent_questions_match_sequential_ones(lab: rrmaj.Lab) -> None:
    def ask_question(number: int) -> rrmaj.Outcome:
        return lab.ask(f"{number} + 1?", protocol=["maj", round_robin], k=3, m=1)

    with ThreadPoolExecutor(4) as executor:
        actual = list(executor.map(ask_question, range(4)))
    assert actual == [ask_question(number) for number in range(4)]


def test_call_can_start_while_another_reads_its_arguments(lab: rrmaj.Lab) -> None:
    def iter_chunks() -> Iterator[int]:
        with ThreadPoolExecutor(1) as executor:
            yield executor.submit(lab.ask, QUESTION, k=2, m=1).result().verdicts[0].k or 0

    assert lab.ask(QUESTION, k=iter_chunks(), m=1).verdicts[0].k == 2


def test_closed_lab_loads_again(lab: rrmaj.Lab) -> None:
    expected = lab.ask(QUESTION, m=1)
    lab.close()
    assert lab.ask(QUESTION, m=1) == expected


def test_pickled_lab_has_the_same_options(lab: rrmaj.Lab) -> None:
    assert pickle.loads(pickle.dumps(lab)).ask(QUESTION, m=1) == lab.ask(QUESTION, m=1)


def test_chat_prompt_includes_earlier_turns(lab: rrmaj.Lab) -> None:
    first = lab.chat(QUESTION, m=1)
    messages = [{"role": "user", "content": QUESTION}, first.message, {"role": "user", "content": QUESTION}]
    assert lab.chat(messages, m=1).usage["prompt_tokens"] > first.usage["prompt_tokens"] + len(QUESTION)


@pytest.mark.parametrize("trajectory_count", [1, 3])
def test_chat_deltas_concatenate_to_the_content(lab: rrmaj.Lab, trajectory_count: int) -> None:
    deltas: list[rrmaj.Delta] = []
    response = lab.chat(QUESTION, k=2, m=trajectory_count, on_delta=deltas.append)
    assert deltas
    assert "".join(delta.text for delta in deltas) == response.content


def test_chat_returns_n_choices(lab: rrmaj.Lab) -> None:
    assert len(lab.chat(QUESTION, n=2, m=1, max_tokens=3, contexts=["a", "b"]).choices) == 2


def test_chat_rejects_zero_choices(lab: rrmaj.Lab) -> None:
    with pytest.raises(rrmaj.InvalidArgumentError, match="`n`"):
        lab.chat(QUESTION, n=0)


def test_chat_accepts_a_python_protocol(lab: rrmaj.Lab) -> None:
    expected = lab.chat(QUESTION, k=2, m=1, contexts=["a", "b"]).content
    assert lab.chat(QUESTION, k=2, m=1, contexts=["a", "b"], protocol=round_robin).content == expected


def test_chat_rejects_an_unknown_role(lab: rrmaj.Lab) -> None:
    with pytest.raises(rrmaj.InvalidArgumentError, match="`messages`"):
        lab.chat([{"role": "narrator", "content": QUESTION}])
