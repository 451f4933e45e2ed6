"""Progress on standard error: a bar on a terminal, plain lines elsewhere."""

from __future__ import annotations

import math
import os
import sys
import time

from tpose.cli.messages import emit, say
from tpose.core.sizes import format_size
from tpose.engine.progress import COMPILING, Progress

_BAR_INTERVAL, _LINE_INTERVAL = 0.2, 2.0  # seconds
_LEAST_BAR = 10  # columns
# For each width in columns, which of the four `_figures` fit into it.
_FIGURES = {48: (0, 1, 2, 3), 28: (0, 2, 3), 16: (0, 3), 4: (0,)}


class Display:
    """A progress listener. A job that ends within its first report never imports rich."""

    def __init__(self) -> None:
        self._as_bar = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._interval = _BAR_INTERVAL if self._as_bar else _LINE_INTERVAL
        self._first: tuple[float, int] | None = None  # so that resumed work is not taken for speed
        self._shown_at = -math.inf
        self._shown: Progress | None = None

    def __call__(self, progress: Progress) -> None:
        if progress.stage == COMPILING:
            self.close()
            say("compiling the kernels, once for this machine; that takes some seconds")
            self._first = None  # the wait says nothing about the job's speed
            return
        now, finished = time.monotonic(), progress.done == progress.total
        self._first = started, done_before = self._first or (now, progress.done)
        if finished and (progress == self._shown or (self._as_bar and not self._shown)):
            return
        if not finished and now - self._shown_at < self._interval:
            return
        self._shown_at, self._shown = now, progress
        rate = (progress.done - done_before) / max(now - started, 1e-6)
        if self._as_bar:
            _draw(_bar(progress, rate, _columns()))
        else:
            say(f"{progress.stage}: {', '.join(filter(None, _figures(progress, rate)))}")

    def close(self) -> None:
        """Take the bar away."""
        if self._as_bar and self._shown:
            _draw(" ")  # tmux takes erasing from its top left corner for clearing the screen


def _draw(line: str) -> None:
    """Replace the bar, and leave the cursor at its start.

    A narrowed terminal folds the old bar into several lines, of which rich's live display would
    erase only one. From the bar's start, all of them lie below.
    """
    emit(f"\r{line}\x1b[J\r")


def _figures(progress: Progress, rate: float) -> tuple[str, str, str, str]:
    """The share that is done, its bytes, the rate and the time left. What is unknown is empty."""
    done, total, _ = progress
    return (
        f"{100 * done // total if total else 100}%",
        f"{format_size(done)} of {format_size(total)}",
        f"{format_size(rate)}/s" if rate > 0 else "",
        f"{_clock((total - done) / rate)} left" if rate > 0 and done < total else "",
    )


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(math.ceil(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


def _columns() -> int:
    """The terminal's width at this moment."""
    try:
        return os.get_terminal_size(sys.stderr.fileno()).columns or 80
    except OSError:
        return 80


def _bar(progress: Progress, rate: float, columns: int) -> str:
    """One line that leaves the last column free, with as many figures as there is room for."""
    from rich.console import Console
    from rich.progress_bar import ProgressBar
    from rich.table import Table

    room, figures = max(1, columns - 1), _figures(progress, rate)
    shared = room - len(progress.stage) - 2  # by the bar and the figures
    usual = next((each for each in _FIGURES if each + _LEAST_BAR <= shared), min(_FIGURES))
    text = "  ".join(figures[index] for index in _FIGURES[usual])
    width = max(1, shared - max(len(text), usual))  # steady, though the figures' length is not
    row = Table.grid(padding=(0, 1))
    for each in (None, width, None):
        row.add_column(width=each, no_wrap=True, overflow="crop")
    row.add_row(progress.stage, ProgressBar(progress.total, progress.done), text)
    console = Console(stderr=True, width=room)
    with console.capture() as captured:
        console.print(row)
    return captured.get().rstrip("\n")
