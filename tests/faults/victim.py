"""Runs a job in a process of its own, which a fault strikes at the chosen system call."""

import errno
import itertools
import multiprocessing
import os
import signal

import tpose
from tests.support import PASSES, tune
from tpose.engine.crew import Pace
from tpose.job import tuning
from tpose.publish.staging import LocalStaging

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [__name__, "tpose.api.jobs", "tpose.formats.hdf5", "tpose.formats.zarr"]
)
_CALLS = {
    "kill": ("pwrite", "rename", "fsync", "unlink", "rmdir", "ftruncate"),
    "kill after a checkpoint": (),
    "full disk": ("pwrite",),
    "read error": ("pread", "preadv"),
}
BUDGET = 4 << 20


def small_plans(passes, budget=BUDGET):
    """Many blocks and frequent checkpoints for a few megabytes."""
    tune(block_memory=budget, costs=PASSES[passes], shortest_checkpoint=0, pace=Pace(tick=0.001))


def usual_plans():
    tuning.TUNING.set(tuning.Tuning(resident_memory=tuning.TUNING.get().resident_memory))


def _run(pipe, fault, at, passes, arguments, options, environment):
    os.environ.update(environment)
    small_plans(passes, options.pop("budget", BUDGET))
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
        record = LocalStaging.write_journal
        LocalStaging.write_journal = lambda *given: (
            record(*given),
            os.kill(os.getpid(), signal.SIGKILL),
        )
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
