"""Runs a job in a process of its own, which a fault strikes at the chosen system call."""

import errno
import itertools
import multiprocessing
import os
import signal

import tpose
from tpose.api import job
from tpose.engine import checkpoints, scheduler
from tpose.formats.staging import Stage
from tpose.planning import costs

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [__name__, "tpose.api.convert", "tpose.formats.hdf5", "tpose.formats.zarr"]
)
_CALLS = {
    "kill": ("pwrite", "rename", "fsync", "unlink", "rmdir", "ftruncate"),
    "kill after a checkpoint": (),
    "full disk": ("pwrite",),
    "read error": ("pread", "preadv"),
}
BUDGET = 4 << 20


def small_plans(patch, passes, budget=BUDGET):
    """Many blocks and frequent checkpoints for a few megabytes. `patch` is like `setattr`."""
    real = job.Budget
    patch(job, "Budget", lambda _, *rest: real(budget + passes, *rest))
    patch(costs, "SCRATCH_BYTE", -1e-6 if passes == 2 else 1.0)
    patch(costs, "SCRATCH_CALL", 0.0 if passes == 2 else 1.0)
    patch(checkpoints, "_SHORTEST", 0)
    patch(scheduler, "_TICK", 0.001)


def _run(pipe, fault, at, passes, arguments, options, environment):
    os.environ.update(environment)
    small_plans(setattr, passes, options.pop("budget", BUDGET))
    counter = itertools.count()

    def striking(real):
        def call(*given, **named):
            if next(counter) >= at:
                if fault == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                raise OSError(errno.ENOSPC if fault == "full disk" else errno.EIO, fault)
            return real(*given, **named)

        return call

    for name in _CALLS[fault]:
        setattr(os, name, striking(getattr(os, name)))
    if fault == "kill after a checkpoint":
        record = Stage.write_journal
        Stage.write_journal = lambda *given: (record(*given), os.kill(os.getpid(), signal.SIGKILL))
    try:
        tpose.convert(*arguments, **options)
        pipe.send(next(counter))
    except tpose.TposeError as error:
        pipe.send(str(error))


def strike(fault, at, passes, *arguments, **options):
    """The number of calls if the job ended well, its message if it failed, None if killed."""
    ours, theirs = _CONTEXT.Pipe()
    given = (theirs, fault, at, passes, arguments, options, dict(os.environ))
    process = _CONTEXT.Process(target=_run, args=given)
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return ours.recv() if process.exitcode == 0 else None
