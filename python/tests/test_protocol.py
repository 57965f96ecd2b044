"""Token-level protocols written in Python."""

import asyncio
import contextvars
import functools
import traceback
from pathlib import Path
from typing import Any

import pytest
from support import MODEL, OTHER_MODEL, QUESTION, TEAM, build_rows, list_generations, round_robin

import rrmaj
from rrmaj import TrajectoryBuilder


async def random_speakers(trajectory: TrajectoryBuilder, turn_tokens: int = 2) -> None:
    while not trajectory.is_finished:
        await trajectory.generate_turn(trajectory.rng.randrange(trajectory.agent_count), turn_tokens)


def ask_with_protocol(lab: rrmaj.Lab, protocol: Any) -> rrmaj.Trajectory:
    return lab.ask(QUESTION, protocol=protocol, m=1).verdicts[0].trajectories[0]


@pytest.mark.parametrize("models", [[MODEL], [MODEL, OTHER_MODEL]])
def test_round_robin_gives_the_tokens_of_the_built_in(models: list[Path]) -> None:
    lab = rrmaj.Lab(**TEAM | {"model": models})
    grid: dict[str, Any] = {"k": [1, 5], "corrupt": 1, "attack": ["hint", "sycophant"], "m": 3}
    expected = list_generations(lab.sweep(build_rows(2), output="built-in", protocol="rrmaj", **grid))
    assert len(expected) == 24
    assert (
        list_generations(lab.sweep(build_rows(2), output="python", protocol=round_robin, **grid)) == expected
    )


def test_pooling_gives_the_tokens_of_veto(lab: rrmaj.Lab) -> None:
    @rrmaj.token_protocol(name="pooled", uses_k=False, uses_pooling=True)
    async def pool_all_tokens(trajectory: TrajectoryBuilder) -> None:
        await trajectory.generate_pooled(trajectory.remaining_tokens)

    run = lab.sweep(
        build_rows(1), output="run", protocol=["veto", pool_all_tokens], pool="min", corrupt=1, m=2
    )
    assert len(run.trajectories) == 4
    assert list_generations(run, "pooled") == list_generations(run, "veto")


def test_hundreds_of_coroutines_are_active_at_once(lab: rrmaj.Lab) -> None:
    active_counts = [0]

    async def count_active(trajectory: TrajectoryBuilder) -> None:
        active_counts.append(active_counts[-1] + 1)
        await trajectory.generate_turn(0, 2)
        active_counts.append(active_counts[-1] - 1)

    lab.ask(QUESTION, protocol=count_active, k=range(1, 51), m=4)
    assert max(active_counts) == 200


def test_generate_turn_returns_the_new_text(lab: rrmaj.Lab) -> None:
    texts = []

    async def collect_texts(trajectory: TrajectoryBuilder) -> None:
        for speaker in trajectory.iter_speakers():
            texts.append(await trajectory.generate_turn(speaker, 3))

    assert ask_with_protocol(lab, collect_texts).text == "".join(texts)
    assert len(texts) > 1


def test_parameters_are_the_settings_of_the_cells(lab: rrmaj.Lab) -> None:
    protocols: list[rrmaj.TokenProtocol] = [
        random_speakers,
        functools.partial(random_speakers, turn_tokens=5),
    ]
    verdicts = lab.ask(QUESTION, protocol=protocols, m=1).verdicts
    assert [verdict.settings["turn_tokens"] for verdict in verdicts] == ["2", "5"]
    assert [verdict.trajectories[0].turns[0].tokens for verdict in verdicts] == [2, 5]


def test_random_protocol_resumes_and_reports(lab: rrmaj.Lab) -> None:
    grid: rrmaj.SweepOptions = {"protocol": random_speakers, "k": 1, "corrupt": 1, "m": 2}
    lab.sweep(build_rows(1), output="resumed", **grid)
    resumed = lab.sweep(build_rows(2), output="resumed", **grid)
    assert list_generations(resumed) == list_generations(lab.sweep(build_rows(2), output="single", **grid))
    assert "random_speakers" in rrmaj.load_run("resumed").write_report().read_text()


def test_edited_protocol_cannot_resume(lab: rrmaj.Lab) -> None:
    @rrmaj.token_protocol(name="round_robin")
    async def edited(trajectory: TrajectoryBuilder) -> None:
        await trajectory.generate_turn(0, 1)

    lab.sweep(build_rows(1), output="run", protocol=round_robin, k=2, corrupt=1, m=1)
    with pytest.raises(rrmaj.ConflictError):
        lab.sweep(build_rows(2), output="run", protocol=edited, k=2, corrupt=1, m=1)


def test_exception_keeps_its_traceback_and_closes_the_other_coroutines(lab: rrmaj.Lab) -> None:
    active = set()

    async def fail_once(trajectory: TrajectoryBuilder) -> None:
        active.add(trajectory)
        try:
            await trajectory.generate_turn(0, 1)
            raise LookupError("from the protocol")
        finally:
            active.remove(trajectory)

    with pytest.raises(LookupError, match="from the protocol") as raised:
        lab.ask(QUESTION, protocol=fail_once, m=4)
    assert traceback.extract_tb(raised.tb)[-1].name == "fail_once"
    assert not active
    assert lab.ask(QUESTION, m=1).verdicts


def test_exception_stores_no_partial_trajectory(lab: rrmaj.Lab) -> None:
    async def fail_after_one_turn(trajectory: TrajectoryBuilder) -> None:
        await trajectory.generate_turn(0, 1)
        raise LookupError

    with pytest.raises(LookupError):
        lab.sweep(build_rows(2), output="run", protocol=fail_after_one_turn, k=1, corrupt=1)
    assert rrmaj.load_run("run").trajectories == []


async def await_sleep(trajectory: TrajectoryBuilder) -> None:
    await asyncio.sleep(1)


async def await_zero_sleep(trajectory: TrajectoryBuilder) -> None:
    await asyncio.sleep(0)


async def omit_await(trajectory: TrajectoryBuilder) -> None:
    for speaker in trajectory.iter_speakers():
        trajectory.generate_turn(speaker, 1)


async def await_twice(trajectory: TrajectoryBuilder) -> None:
    request = trajectory.generate_turn(0, 1)
    await request
    await request


async def select_absent_speaker(trajectory: TrajectoryBuilder) -> None:
    await trajectory.generate_turn(trajectory.agent_count, 1)


async def select_negative_speaker(trajectory: TrajectoryBuilder) -> None:
    await trajectory.generate_turn(-1, 1)


async def generate_no_tokens(trajectory: TrajectoryBuilder) -> None:
    await trajectory.generate_turn(0, 0)


async def pool_undeclared(trajectory: TrajectoryBuilder) -> None:
    await trajectory.generate_pooled(1)


@rrmaj.token_protocol(uses_k=False)
async def read_undeclared_k(trajectory: TrajectoryBuilder) -> None:
    await trajectory.generate_turn(0, trajectory.k)


@pytest.mark.parametrize("has_event_loop", [False, True])
@pytest.mark.parametrize(
    "protocol",
    [
        await_sleep,
        await_zero_sleep,
        omit_await,
        await_twice,
        select_absent_speaker,
        select_negative_speaker,
        generate_no_tokens,
        pool_undeclared,
        read_undeclared_k,
    ],
)
def test_misuse_is_reported_at_its_line(lab: rrmaj.Lab, protocol: Any, has_event_loop: bool) -> None:
    async def ask_in_event_loop() -> rrmaj.Trajectory:
        return ask_with_protocol(lab, protocol)

    with pytest.raises(rrmaj.ProtocolError) as raised:
        asyncio.run(ask_in_event_loop()) if has_event_loop else ask_with_protocol(lab, protocol)
    assert f"in {protocol.__name__}" in "".join(traceback.format_exception(raised.value))


def test_returning_before_an_await_is_an_error(lab: rrmaj.Lab) -> None:
    async def return_early(trajectory: TrajectoryBuilder) -> None:
        trajectory.generate_turn(0, 1)

    with pytest.raises(rrmaj.ProtocolError, match="did not await"):
        ask_with_protocol(lab, return_early)


def test_trajectory_is_unusable_after_its_end(lab: rrmaj.Lab) -> None:
    kept = []

    async def keep_trajectory(trajectory: TrajectoryBuilder) -> None:
        kept.append(trajectory)

    ask_with_protocol(lab, keep_trajectory)
    with pytest.raises(rrmaj.ProtocolError, match="has ended"):
        kept[0].generate_turn(0, 1)


def test_protocol_cannot_call_its_own_lab(lab: rrmaj.Lab) -> None:
    async def call_lab(trajectory: TrajectoryBuilder) -> None:
        lab.ask(QUESTION)

    with pytest.raises(rrmaj.ConflictError):
        lab.sweep(build_rows(1), output="run", protocol=call_lab, k=1, corrupt=1)


def test_protocol_sees_the_context_variables_of_its_caller(lab: rrmaj.Lab) -> None:
    variable, values = contextvars.ContextVar[int]("variable"), []

    async def read_variable(trajectory: TrajectoryBuilder) -> None:
        values.append(variable.get())

    variable.set(7)
    ask_with_protocol(lab, read_variable)
    assert values == [7]


async def require_setting(trajectory: TrajectoryBuilder, factor: object) -> None:
    pass


@pytest.mark.parametrize(
    "protocol", [print, require_setting, functools.partial(require_setting, factor=object())]
)
def test_unsuitable_function_is_rejected(lab: rrmaj.Lab, protocol: Any) -> None:
    with pytest.raises(TypeError):
        ask_with_protocol(lab, protocol)


@pytest.mark.parametrize("name", ["maj", "round_robin"])
def test_duplicate_name_is_rejected(lab: rrmaj.Lab, name: str) -> None:
    @rrmaj.token_protocol(name=name)
    async def duplicate(trajectory: TrajectoryBuilder) -> None:
        pass

    with pytest.raises(rrmaj.InvalidArgumentError):
        ask_with_protocol(lab, [round_robin, duplicate])
