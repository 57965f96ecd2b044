"""The calls that run models."""

from __future__ import annotations

import contextlib
import json
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from typing_extensions import Self, Unpack

from . import _rrmaj
from ._job import JobRunner
from ._options import (
    AskOptions,
    ChatOptions,
    LabAndAskOptions,
    LabAndSweepOptions,
    LabOptions,
    StrPath,
    SweepOptions,
    check_keywords,
    declare_keywords,
)
from ._results import ChatResponse, Delta, Outcome, build_chat_response, build_outcome
from ._rows import encode_json, encode_json_lines, read_rows
from ._run import Run, resolve_directory
from .errors import ConflictError


class Lab:
    """A team whose models stay loaded between calls, and whose later questions reuse cached prefixes.

    The constructor downloads and converts the models; the first call loads their weights. Threads that call `ask` or
    `chat` concurrently share batches. `LabOptions` describes the keywords.
    """

    @declare_keywords(LabOptions)
    def __init__(self, **options: Unpack[LabOptions]) -> None:
        check_keywords("Lab", options, LabOptions)
        self._configure(options, is_single_use=False)
        JobRunner(self._progress).run_job(self._native_lab.start_preparing)

    @declare_keywords(AskOptions)
    def ask(self, question: str, **options: Unpack[AskOptions]) -> Outcome:
        """Runs every cell of the grid on one question, as `rrmaj ask` does. `AskOptions` describes the keywords."""
        check_keywords("Lab.ask", options, AskOptions)
        runner = JobRunner(self._progress)
        arguments = {**runner.register_protocols(options), "question": question}
        with self._reject_reentrant_call():
            outcome_json, labels = runner.run_job(lambda job: self._native_lab.start_ask(job, arguments))
        return build_outcome(json.loads(outcome_json), labels)

    @declare_keywords(ChatOptions)
    def chat(
        self,
        messages: str | Iterable[Mapping[str, str]],
        *,
        on_delta: Callable[[Delta], object] | None = None,
        **options: Unpack[ChatOptions],
    ) -> ChatResponse:
        """Generates the team's response to a conversation. `ChatOptions` describes the other keywords.

        Args:
            messages: Dicts with a `role` (`system`, `user` or `assistant`) and a `content`, or one user message.
            on_delta: Receives the text as it is generated if `m` is 1, and otherwise after the vote.
        """
        check_keywords("Lab.chat", options, ChatOptions)
        runner = JobRunner(self._progress if on_delta is None else False, on_delta)
        arguments = runner.register_protocols(options)
        conversation = (
            [{"role": "user", "content": messages}] if isinstance(messages, str) else list(messages)
        )
        with self._reject_reentrant_call():
            response_json, labels = runner.run_job(
                lambda job: self._native_lab.start_chat(job, encode_json(conversation), arguments)
            )
        return build_chat_response(json.loads(response_json), labels)

    @declare_keywords(SweepOptions)
    def sweep(
        self, data: StrPath | Iterable[Any] | None = None, *, output: StrPath, **options: Unpack[SweepOptions]
    ) -> Run:
        """Creates, resumes or extends a run directory and writes its report, as `rrmaj sweep` does.

        Its questions share batches, so this is much faster than a loop over `ask`. After Ctrl-C or any other exception,
        the finished trajectories are kept. `SweepOptions` describes the other keywords.

        Args:
            data: A file, a Hub dataset, a DataFrame, a dict of columns, or an iterable of dicts or of questions.
                Defaults to the built-in questions.
            output: The run directory.
        """
        check_keywords("Lab.sweep", options, SweepOptions)
        runner, directory = JobRunner(self._progress), resolve_directory(output, "output")
        arguments, json_lines = {**runner.register_protocols(options), "output": directory}, None
        if data is None or isinstance(data, str | os.PathLike):
            arguments["data"] = data
        else:
            json_lines = encode_json_lines(read_rows(data, "data", text_column="question"))
        with self._reject_reentrant_call():
            result = runner.run_job(
                lambda job: self._native_lab.start_sweep(job, json_lines, arguments), is_sweep=True
            )
        return Run(directory, *result)

    def close(self) -> None:
        """Frees the models' memory once the running calls have finished. A later call loads them again."""
        self._native_lab.unload_models()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Callable[..., Lab], tuple[Mapping[str, Any], bool]]:
        """A copy has the same options, and loads its own models."""
        return _create_unprepared_lab, (self._options, False)

    def __repr__(self) -> str:
        return f"Lab({', '.join(f'{keyword}={value!r}' for keyword, value in self._options.items())})"

    def _configure(self, options: Mapping[str, Any], is_single_use: bool) -> None:
        self._options = {
            key: list(value) if isinstance(value, Iterator) else value for key, value in options.items()
        }
        self._progress: bool | None = options.get("progress")
        self._native_lab = _rrmaj.Lab(self._options, is_single_use)
        self._thread_state = threading.local()

    @contextlib.contextmanager
    def _reject_reentrant_call(self) -> Iterator[None]:
        if getattr(self._thread_state, "is_in_call", False):
            raise ConflictError(
                "a protocol or callback cannot call its own Lab, which would deadlock; use another Lab"
            )
        try:
            self._thread_state.is_in_call = True
            yield
        finally:
            self._thread_state.is_in_call = False


def _create_unprepared_lab(options: Mapping[str, Any], is_single_use: bool) -> Lab:
    """A `Lab` that downloads its models only after its first call has validated its arguments.

    If `is_single_use`, the default team size depends on the contexts of that call's questions.
    """
    lab = Lab.__new__(Lab)
    lab._configure(
        {key: value for key, value in options.items() if key in LabOptions.__annotations__}, is_single_use
    )
    return lab


def _select_call_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key not in LabOptions.__annotations__}


@declare_keywords(LabAndAskOptions)
def ask(question: str, **options: Unpack[LabAndAskOptions]) -> Outcome:
    """Loads a team and calls `Lab.ask`. It takes the keywords of both. For several questions, use a `Lab`."""
    check_keywords("ask", options, LabAndAskOptions)
    with _create_unprepared_lab(options, is_single_use=True) as lab:
        return lab.ask(question, **_select_call_options(options))


@declare_keywords(LabAndSweepOptions)
def sweep(
    data: StrPath | Iterable[Any] | None = None, *, output: StrPath, **options: Unpack[LabAndSweepOptions]
) -> Run:
    """Loads a team and calls `Lab.sweep`. It takes the keywords of both."""
    check_keywords("sweep", options, LabAndSweepOptions)
    with _create_unprepared_lab(options, is_single_use=True) as lab:
        return lab.sweep(data, output=output, **_select_call_options(options))
