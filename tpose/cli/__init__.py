"""The command's entry point: signals, failures and exit statuses."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
from typing import NoReturn

from tpose import _NOT_ON_WINDOWS

_FAILED, _USAGE, _INTERRUPTED, _CLOSED_PIPE = 1, 2, 130, 141


def main() -> NoReturn:
    """Run the command and exit."""
    if sys.platform == "win32":
        sys.exit(_NOT_ON_WINDOWS)
    from tpose.cli.signals import Interrupted, raise_on_signals

    # No linear algebra happens here, and OpenBLAS takes a while to start its threads.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if not any(word.startswith("--device") for word in sys.argv):
        # zarr-python imports CuPy if it can, which takes a second and 100 MB of the cap.
        sys.modules["cupy"] = None  # type: ignore[assignment]
    gc.set_threshold(100_000)  # imports make many objects and no garbage
    if sys.stderr is None:  # closed by the caller; `print` would turn to standard output
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    try:
        raise_on_signals()
        status = run(sys.argv[1:])
    except Interrupted:
        with contextlib.suppress(OSError):  # after a hang-up, the terminal is gone
            print("tpose: interrupted.", file=sys.stderr)
        status = _INTERRUPTED
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, AttributeError):
            stream.flush()
    # Every file is closed by now, and unloading the libraries would take a tenth of a second.
    os._exit(status)


def run(arguments: list[str]) -> int:
    """The exit status of one command line."""
    from tpose.cli.messages import complain
    from tpose.core.environment import explained
    from tpose.core.errors import ClosedPipeError, TposeError, UsageError
    from tpose.core.options import MEMORY, spelled_as

    try:
        with spelled_as("flags"):
            return _obey(arguments)
    except ClosedPipeError:
        return _CLOSED_PIPE
    except TposeError as error:
        complain(error)
        return _USAGE if isinstance(error, UsageError) else _FAILED
    except Exception as error:
        with spelled_as("flags"):
            if cause := explained(error):
                complain(cause)
            elif isinstance(error, MemoryError):
                complain(TposeError("the system ran out of memory.", f"Give a smaller {MEMORY}."))
            else:
                raise
        return _FAILED


def _obey(arguments: list[str]) -> int:
    """The help needs no NumPy, and a job needs no click."""
    from tpose.cli.arguments import parse

    given = "--help" if os.environ.get("_TPOSE_COMPLETE") else parse(arguments)
    if isinstance(given, str):
        from tpose.cli.command import command

        return command.main([given], "tpose", standalone_mode=False) or 0
    from tpose.cli.actions import act

    return act(**given)
