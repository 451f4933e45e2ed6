"""Progress on standard error: a bar on a terminal, plain lines elsewhere."""

from __future__ import annotations

import sys
import time
from typing import TYPE_CHECKING, Any

from tpose.cli.messages import say
from tpose.core.sizes import format_size

if TYPE_CHECKING:
    from tpose.api.results import Progress

_LINE_INTERVAL = 2.0  # seconds


class Display:
    """A progress listener. A job that ends within its first report never imports rich."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._said = -_LINE_INTERVAL
        self._bar: Any = None

    def __call__(self, progress: Progress) -> None:
        done, total, stage = progress
        elapsed = time.monotonic() - self._started
        if not sys.stderr.isatty():
            if elapsed - self._said >= _LINE_INTERVAL or done == total:
                self._said = elapsed
                left = f", {elapsed * (total - done) / done:.0f} s left" if 0 < done < total else ""
                say(
                    f"{stage}: {100 * done // total if total else 100}%, {format_size(done)} of "
                    f"{format_size(total)}, {format_size(done / max(elapsed, 1e-6))}/s{left}"
                )
        elif self._bar:
            self._bar.update(self._bar.task_ids[0], completed=done, total=total, description=stage)
        elif done < total:
            self._bar = _bar()
            self._bar.add_task(stage, completed=done, total=total)
            self._bar.start()

    def close(self) -> None:
        """Take the bar away."""
        if self._bar:
            self._bar.stop()
            self._bar = None


def _bar() -> Any:
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    roomy = [progress.DownloadColumn(binary_units=True)] if console.width >= 70 else []
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=None),
        progress.TaskProgressColumn(),
        *roomy,
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(compact=True),
        console=console,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=5,
    )
