"""Turns Ctrl-C, SIGTERM and SIGHUP into one exception, so that a stopped job cleans up."""

from __future__ import annotations

import signal
import sys
from types import FrameType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tpose.publish.place import Place

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_CLEANUP_SECONDS = 60  # after this long the process dies, in case a server has stopped answering
_RETRY_SECONDS = 0.001

_published: list[Place] = []  # the job's last target, once that is complete


class Interrupted(BaseException):
    """A signal arrived. This is no KeyboardInterrupt, which a library may handle in its own way."""


def raise_on_signals() -> None:
    """From now on, the first signal raises `Interrupted` in the main thread."""
    for number in _SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores SIGHUP on purpose
            signal.signal(number, _interrupt)
    sys.unraisablehook = _retry_lost_interrupt


def finish_regardless(place: Place) -> None:
    """Let the job end in spite of any signal, once publishing its target cannot be given up.

    A user who is told that a job in place was interrupted would run it again, and so flip it back.
    """
    _published[:] = [place]


def _interrupt(_number: int, frame: FrameType | None) -> None:
    if any(place.is_committed() for place in _published):
        return
    while frame:
        if frame.f_code is _retry_lost_interrupt.__code__:  # the exception would be lost again
            return
        frame = frame.f_back
    for number in _SIGNALS:  # a second signal must not cut the cleanup short
        signal.signal(number, signal.SIG_IGN)
    signal.alarm(_CLEANUP_SECONDS)  # this replaces the timer of a retry
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    raise Interrupted


def _retry_lost_interrupt(lost: sys.UnraisableHookArgs) -> None:
    """Raise `Interrupted` again a moment later, if Python had to discard it.

    That happens when the handler runs inside a `__del__` method or the callback of a weak
    reference, of which h5py and the import system have many.
    """
    if isinstance(lost.exc_value, Interrupted):
        signal.signal(signal.SIGALRM, _interrupt)
        signal.setitimer(signal.ITIMER_REAL, _RETRY_SECONDS, _RETRY_SECONDS)
    else:
        sys.__unraisablehook__(lost)
