"""Ctrl-C, progress, event loops, `fork` and interpreter exit."""

import asyncio
import hashlib
import http.server
import json
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest
from support import (
    MODEL,
    QUESTION,
    SMALL_GRID,
    TEAM,
    TIMEOUT_SECONDS,
    build_rows,
    list_generations,
    round_robin,
    wait_until,
)

import rrmaj


@pytest.fixture(autouse=True)
def install_sigint_handler() -> Iterator[None]:
    """A shell's background job ignores SIGINT, and Python then installs no handler of its own."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def interrupt_when(is_ready: Callable[[], bool]) -> None:
    """Sends SIGINT from another thread, which can run only if the call has released the GIL."""

    def send_signal() -> None:
        wait_until(is_ready)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=send_signal, daemon=True).start()


def test_ctrl_c_keeps_finished_records(lab: rrmaj.Lab) -> None:
    path = Path("run/trajectories.jsonl")
    interrupt_when(lambda: path.exists() and b"\n" in path.read_bytes())
    with pytest.raises(KeyboardInterrupt):
        lab.sweep(build_rows(2000), output="run", protocol="maj", corrupt=0, m=100)
    run = rrmaj.load_run("run")
    assert 0 < len(run.trajectories) < 2000 * 100


def test_interrupted_sweep_resumes_to_the_same_records(lab: rrmaj.Lab) -> None:
    finished_count = 0

    async def interrupt_once(trajectory: rrmaj.TrajectoryBuilder) -> None:
        nonlocal finished_count
        await round_robin(trajectory)
        finished_count += 1
        if finished_count == 5:
            signal.raise_signal(signal.SIGINT)

    grid: rrmaj.SweepOptions = {"protocol": interrupt_once, "k": 4, "corrupt": 1, "m": 3}
    with pytest.raises(KeyboardInterrupt):
        lab.sweep(build_rows(3), output="resumed", **grid)
    assert len(rrmaj.load_run("resumed").trajectories) == 4
    resumed = lab.sweep(build_rows(3), output="resumed", **grid)
    assert list_generations(resumed) == list_generations(lab.sweep(build_rows(3), output="single", **grid))


def test_ctrl_c_stops_a_protocol_that_never_awaits(lab: rrmaj.Lab) -> None:
    has_started = threading.Event()

    async def loop_forever(trajectory: rrmaj.TrajectoryBuilder) -> None:
        while not trajectory.is_finished:
            has_started.set()

    interrupt_when(has_started.is_set)
    with pytest.raises(KeyboardInterrupt):
        lab.ask(QUESTION, protocol=loop_forever)
    assert lab.ask(QUESTION, m=1).verdicts


class StallingHubHandler(http.server.BaseHTTPRequestHandler):
    """Serves `MODEL`. A download without a range stalls halfway, until the client disconnects."""

    offsets: list[int]

    def do_GET(self) -> None:
        content = MODEL.read_bytes()
        if "/resolve/" not in self.path:
            entry = {"type": "file", "path": "model.gguf", "size": len(content), "oid": "b" * 40}
            listing = [{**entry, "lfs": {"oid": hashlib.sha256(content).hexdigest()}}]
            body = json.dumps(listing if "/tree/" in self.path else {"sha": "a" * 40}).encode()
            return self.send_body(200, len(body), body)
        if byte_range := self.headers["Range"]:
            first, last = map(int, byte_range.removeprefix("bytes=").split("-"))
            self.offsets.append(first)
            return self.send_body(206, last + 1 - first, content[first : last + 1])
        self.send_body(200, len(content), content[: len(content) // 2])
        self.rfile.read()

    def send_body(self, status: int, content_length: int, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(content_length))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def download_offsets(monkeypatch: pytest.MonkeyPatch) -> Iterator[list[int]]:
    """Starts a mock Hub, and yields the start offset of each range request."""
    StallingHubHandler.offsets = []
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), StallingHubHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", str(TIMEOUT_SECONDS))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.delenv("HF_HUB_OFFLINE")
        yield StallingHubHandler.offsets
        server.shutdown()


def test_ctrl_c_stops_a_download_that_then_resumes(download_offsets: list[int]) -> None:
    half_size = MODEL.stat().st_size // 2
    interrupt_when(
        lambda: any(path.stat().st_size == half_size for path in Path("hub").rglob("*.incomplete"))
    )
    with pytest.raises(KeyboardInterrupt):
        rrmaj.Lab(model="acme/tiny")
    rrmaj.Lab(model="acme/tiny")
    assert download_offsets[-1] == half_size


@pytest.mark.parametrize("progress", [None, False, True])
def test_progress_is_shown_only_on_request_outside_a_terminal(
    capsys: pytest.CaptureFixture[str], progress: bool | None
) -> None:
    async def wait_for_display(trajectory: rrmaj.TrajectoryBuilder) -> None:
        for speaker in trajectory.iter_speakers():
            threading.Event().wait(0.02)
            await trajectory.generate_turn(speaker, 1)

    lab = rrmaj.Lab(**TEAM | {"progress": progress})
    lab.sweep(build_rows(2), output="run", protocol=wait_for_display, k=1, corrupt=1, m=1)
    output = capsys.readouterr()
    assert output.out == ""
    assert "/2 trajectories" in output.err if progress else output.err == ""


def test_call_works_inside_a_running_event_loop(lab: rrmaj.Lab) -> None:
    def ask_question() -> rrmaj.Outcome:
        return lab.ask(QUESTION, protocol=round_robin, m=1)

    async def ask_twice() -> list[rrmaj.Outcome]:
        return [ask_question(), await asyncio.to_thread(ask_question)]

    first, second = asyncio.run(ask_twice())
    assert first == second


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_forked_process_can_use_the_lab_of_its_parent(lab: rrmaj.Lab) -> None:
    expected_run = lab.sweep(build_rows(1), output="parent", **SMALL_GRID)
    expected_outcome = lab.ask(QUESTION, m=1)

    def use_lab() -> None:
        assert lab.ask(QUESTION, m=1) == expected_outcome
        lab.sweep(build_rows(1), output="child", **SMALL_GRID)

    child = multiprocessing.get_context("fork").Process(target=use_lab, daemon=True)
    child.start()
    child.join(TIMEOUT_SECONDS)
    assert child.exitcode == 0
    assert list_generations(rrmaj.load_run("child")) == list_generations(expected_run)


def test_interpreter_exits_during_a_call_on_a_daemon_thread() -> None:
    script = """if True:
        import sys, threading, rrmaj
        has_started = threading.Event()

        async def loop_forever(trajectory):
            while True:
                await trajectory.generate_turn(0, 1)
                has_started.set()

        lab = rrmaj.Lab(model=sys.argv[1], shots=0, max_tokens=4)
        threading.Thread(target=lambda: lab.ask("1 + 1?", protocol=loop_forever), daemon=True).start()
        has_started.wait()
    """
    result = subprocess.run(
        [sys.executable, "-c", script, MODEL], check=False, capture_output=True, timeout=TIMEOUT_SECONDS
    )
    assert (result.returncode, result.stderr) == (0, b"")


def test_example_protocol_runs(lab: rrmaj.Lab) -> None:
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "token_protocol.py"))
    [trajectory] = lab.ask(QUESTION, protocol=example["doubling"], k=4, m=1).verdicts[0].trajectories
    assert [turn.tokens for turn in trajectory.turns][:3] == [1, 2, 4]
