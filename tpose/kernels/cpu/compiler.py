"""The child process that compiles a numba program: `python -m compiler MODULE FILE`.

The memory cap covers this process together with its parent, so it keeps itself small.
"""

from __future__ import annotations

import runpy
import sys
import threading
import time

from tpose.core import machine


def _keep_releasing() -> None:
    """Each stage of a compilation uses other parts of LLVM, and all would stay resident."""
    while True:
        time.sleep(0.1)
        machine.release_libraries()


if __name__ == "__main__":
    sys.modules["scipy"] = None  # type: ignore[assignment]  # numba would import it, for BLAS
    threading.Thread(target=_keep_releasing, daemon=True).start()
    runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
