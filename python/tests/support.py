"""Tiny models and questions, and comparisons of runs."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import rrmaj

FIXTURES = Path(__file__).resolve().parents[2] / "tests" / "fixtures"
MODEL = FIXTURES / "families" / "llama3" / "model.gguf"
OTHER_MODEL = FIXTURES / "families" / "qwen3" / "model.gguf"
# The models are byte-level, so few-shot examples would add about a thousand tokens.
IDENTICAL_TEAM: rrmaj.LabOptions = {"model": MODEL, "shots": 0, "max_tokens": 12, "threads": 1}
# The agents differ, so that the tokens depend on the speaker.
TEAM: rrmaj.LabOptions = {**IDENTICAL_TEAM, "team": [{"context": text} for text in ("A", "Bb", "Ccc")]}
SMALL_GRID: rrmaj.SweepOptions = {"protocol": "maj", "corrupt": 0, "m": 1}
QUESTION = "What is 2 + 2?"
TIMEOUT_SECONDS = 120


async def round_robin(trajectory: rrmaj.TrajectoryBuilder) -> None:
    for speaker in trajectory.iter_speakers():
        await trajectory.generate_turn(speaker, trajectory.k)


def build_rows(row_count: int) -> list[dict[str, Any]]:
    return [
        {"id": f"q{index}", "question": f"{index} + 3?", "answer": index + 3} for index in range(row_count)
    ]


def list_generations(run: rrmaj.Run, protocol: str | None = None) -> list[str]:
    """Each record of `protocol` without the protocol's name and settings, sorted."""
    rows = (row for row in run.trajectories if protocol in (None, row["protocol"]))
    return sorted(json.dumps({**row, "protocol": None, "settings": None}) for row in rows)


def wait_until(is_ready: Callable[[], bool]) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not is_ready():
        assert time.monotonic() < deadline
        time.sleep(0.005)
