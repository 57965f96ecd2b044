"""Progress bars in terminals and notebooks."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tqdm import TqdmWarning

with warnings.catch_warnings():
    # In a notebook without ipywidgets, tqdm warns and then uses its text bar, which works there.
    warnings.simplefilter("ignore", TqdmWarning)
    from tqdm.auto import tqdm

if TYPE_CHECKING:
    from ._rrmaj import ProgressState

# tqdm's own time estimate would be misleading, since hundreds of trajectories are incomplete at any moment.
_GENERATION_FORMAT = "{l_bar}{bar}| {n}/{total} trajectories [{elapsed}{postfix}]"


class ProgressDisplay:
    """Shows one bar at a time, and removes it when its operation ends."""

    def __init__(self, is_enabled: bool | None) -> None:
        if is_enabled is None:
            is_enabled = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        self._is_enabled = is_enabled
        self._bar: tqdm[Any] | None = None
        self._operation: tuple[str, int] | None = None

    def show_progress(self, state: ProgressState | None) -> None:
        if state is None or (state["label"], state["total"]) != self._operation:
            self.close_bar()
        if state is None or not self._is_enabled:
            return
        if self._bar is None:
            self._operation = state["label"], state["total"]
            self._bar = tqdm(
                desc=state["label"],
                total=state["total"] or None,
                initial=state["done"],
                unit="B",
                unit_scale=state["is_transfer"],
                bar_format=None if state["is_transfer"] else _GENERATION_FORMAT,
                miniters=0,
                dynamic_ncols=True,
                leave=False,
            )
        if state["tokens_per_second"] > 0:
            time_left = tqdm.format_interval(state["seconds_left"])
            self._bar.set_postfix_str(
                f"{time_left} left, {state['tokens_per_second']:.0f} tokens/s", refresh=False
            )
        self._bar.update(state["done"] - self._bar.n)

    def show_note(self, message: str) -> None:
        if self._is_enabled:
            tqdm.write(message, file=sys.stderr)

    @contextlib.contextmanager
    def hide_bar(self) -> Iterator[None]:
        """Keeps other output on standard error from interleaving with the bar."""
        with contextlib.nullcontext() if self._bar is None else tqdm.external_write_mode(file=sys.stderr):
            yield

    def close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = self._operation = None
