"""Runs a native job: shows its progress and warnings, resumes its protocols, and cancels it on any exception."""

from __future__ import annotations

import inspect
import os
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from . import _rrmaj
from ._progress import ProgressDisplay
from ._protocol import ProtocolDriver
from ._results import Delta
from .errors import RrmajWarning

STOP_TIMEOUT_SECONDS = 2.0
"""How long an exception waits for its job to stop. A slower job, such as one that is loading weights, stops in the
background. Finished records are already on disk, so the process may exit meanwhile."""

_stopping_sweeps: list[_rrmaj.Job] = []
"""Cancelled sweeps that may still have their run directories locked."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stopping_sweeps.clear)


class JobRunner:
    """The handler of one job's callbacks. They all run on the thread that calls `run_job`."""

    def __init__(self, progress: bool | None, on_delta: Callable[[Delta], object] | None = None) -> None:
        self.driver = ProtocolDriver()
        self._display = ProgressDisplay(progress)
        self._on_delta = on_delta
        self._seen_messages: set[str] = set()

    def register_protocols(self, options: Mapping[str, object]) -> dict[str, object]:
        """Returns `options` with each function in `protocol` replaced by its `ProtocolSpec`."""
        value = options.get("protocol")
        if value is None:
            return dict(options)
        items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
        specs = [item if isinstance(item, str) else self.driver.register_protocol(item) for item in items]
        return {**options, "protocol": specs}

    def run_job(self, start_job: Callable[[_rrmaj.Job], None], *, is_sweep: bool = False) -> Any:
        while is_sweep and _stopping_sweeps:
            _stopping_sweeps[:] = [job for job in _stopping_sweeps if not job.cancel()]
        job = _rrmaj.Job()
        try:
            start_job(job)
            while (result := job.handle_events(self)) is None:
                self._display.show_progress(job.get_progress())
            return result
        except BaseException:
            if is_sweep:
                _stopping_sweeps.append(job)
            deadline = time.monotonic() + STOP_TIMEOUT_SECONDS
            while not job.cancel() and time.monotonic() < deadline:
                pass
            raise
        finally:
            self._display.close_bar()
            self.driver.close_all_trajectories()

    def emit_warning(self, message: str) -> None:
        if self._is_new_message(message):
            with self._display.hide_bar():
                warnings.warn(message, RrmajWarning, stacklevel=_find_caller_stack_level())

    def show_note(self, message: str) -> None:
        if self._is_new_message(message):
            self._display.show_note(message)

    def emit_delta(self, *fields: Any) -> None:
        if self._on_delta is not None:
            self._on_delta(Delta(*fields))

    def _is_new_message(self, message: str) -> bool:
        is_new = message not in self._seen_messages
        self._seen_messages.add(message)
        return is_new


def _find_caller_stack_level() -> int:
    """The `stacklevel`, for this function's caller, of the innermost frame outside the package."""
    frame, stack_level = inspect.currentframe(), 0
    while frame is not None and frame.f_globals.get("__package__") == __package__:
        frame, stack_level = frame.f_back, stack_level + 1
    return stack_level
