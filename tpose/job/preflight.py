"""The second step of a job: asks whether the targets may be written, and takes the lock of each."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tpose import formats
from tpose.core.errors import ExistsError, TposeError, UsageError, Warn, listing
from tpose.core.frozen import frozen, replace
from tpose.core.model import leaf, parent
from tpose.core.options import CONCAT, RULE
from tpose.core.sidecar import Sidecar
from tpose.formats.base import Reading
from tpose.job.options import Options
from tpose.job.overlap import OverlapError, files_of, guard, refuse_replaced_lists
from tpose.job.resume import take_over
from tpose.job.sidecars import sidecar_changes
from tpose.job.space import check_space
from tpose.job.target import Target
from tpose.job.task import Job, Output
from tpose.publish.place import Place
from tpose.publish.protocol import Staging
from tpose.publish.replacing import check_writable, in_the_way
from tpose.storage.locations import Location

if TYPE_CHECKING:
    from tpose.engine.journal import Journal


class NeighbourError(UsageError):
    """The group around the target array describes its axes, and would become wrong."""


@frozen
class Clearance:
    """The result of `clear`: one target's lock is held, and there is a place to build it."""

    staging: Staging
    place: Place
    journal: Journal | None  # for a resumable job
    container_fingerprint: object  # see `Target.container_fingerprint`

    def save_journal(self) -> None:
        """Store the journal as it is now."""
        if self.journal:
            self.staging.write_journal(self.journal.dump())


def preflight(job: Job, pending: Sequence[Output], warn: Warn) -> None:
    """Refuse a job that would lose or damage data. `pending` are the outputs yet to be written."""
    for output in pending:
        if output.arrays[0].axes.changes:
            _check_neighbours(output.target, warn)
    targets, complete = [each.target for each in job.outputs], job.outputs[0].complete
    lists = job.task.options.request.list_files
    refuse_replaced_lists(lists, (each for target in targets for each in target.replaced()))
    if job.task.options.append:
        from tpose.job.append import guard_append

        guard_append(job.source, targets[0])
    else:
        guard(job.source, {array.name for array in job.arrays}, targets, complete=complete)
    # `clear` asks this again under each lock. A job should not stop at its last target, though.
    if len(pending) > 1:
        for output in pending:
            _check_replacement(output.target, job.task.options)
        if not job.task.options.resume:  # kept work has some of its space already
            check_space(job, pending)
    for output in pending:
        # For a lone target that is left to `clear`, whose lock may first undo a killed run.
        with contextlib.suppress(*[ExistsError] * (len(pending) == 1)):
            _sidecars(job, output, warn)


def _sidecars(job: Job, output: Output, warn: Warn) -> dict[str, Sidecar | None]:
    if not output.target.sidecars:
        return {}
    read = itertools.chain(files_of(job.task.sources.locations), job.source.footprints())
    info, overwrite = output.arrays[0].target, job.task.options.overwrite
    try:
        return sidecar_changes(
            output.beside, output.target, info, read, overwrite=overwrite, warn=warn
        )
    except OverlapError as error:
        if job.task.options.append:
            error.remedy = f"Join the target and the sources under another name, with {CONCAT}."
        raise


def clear(job: Job, output: Output, staging: Staging) -> tuple[Output, Clearance]:
    """Lock one target, and pick up any work that an earlier run has kept for it.

    The output is returned too, because resuming plans it again with the journal's block shapes.
    """
    task, target = job.task, output.target
    staging.lock()
    fingerprint = target.container_fingerprint()
    _check_replacement(target, task.options)
    place = staging.place(folder=target.is_store, base=target.existing_container)
    if sidecars := _sidecars(job, output, lambda _: None):  # `preflight` has warned
        place = replace(place, sidecars=sidecars)
    if task.executor.shares_files:
        place = replace(place, shared=True)
    output, journal = take_over(job, output, staging, place)
    if journal:
        place = replace(
            place,
            resuming=True,
            resume_folder=lambda: staging.scratch(target.scratch_folder(task.options)),
        )
    if not (journal and journal.blocks):  # a resumed job has some of its space already
        check_space(job, [output])
    return output, Clearance(staging, place, journal, fingerprint)


def _check_replacement(target: Target, options: Options) -> None:
    """Refuse to replace a target without `-f`, or a folder or file of another kind."""
    file_format = target.format
    path = next(filter(os.path.exists, target.pair or ()), target.location.path)
    if target.is_store and os.path.ismount(target.path):
        raise TposeError(
            f"{path} is a mount point, so a store that is built beside it cannot be moved there.",
            f"Write to a folder within it, as in {os.path.join(path, 'out.zarr')}.",
        )
    if target.piped or not target.exists:
        return
    if os.path.isdir(path) and not file_format.is_container(path):
        kind = "a folder that is not a Zarr store" if target.is_store else "a folder"
        raise TposeError(
            f"{path} is {kind}, and tpose does not remove it.", "Choose another target."
        )
    if target.is_store and not os.path.isdir(path):
        raise TposeError(
            f"{path} is a file, not a Zarr store.", "Remove it, or choose another name."
        )
    taken = target.location.name is None or file_format.has_array(target.location)
    if taken and not options.overwrite:
        raise in_the_way(path if target.pair else target.label, path)
    if not target.is_uploaded:
        check_writable(path)


def _check_neighbours(target: Target, warn: Warn) -> None:
    """Refuse to permute one array within a group whose metadata describes that array's axes.

    Writing to `scan.nxs:/entry/data/counts` changes nothing else in the file, so the group's `axes`
    attribute would go stale. Metadata that only looks like such a description gets a warning.
    """
    name = target.location.name
    if not (name and target.existing_container and target.format.keeps_attributes):
        return
    from tpose.metadata import conventions

    try:
        source = formats.open_source(
            Location(target.existing_container, parent(name) or None), Reading()
        )
    except TposeError:  # the group is new, or `_check_replacement` will report the error
        return
    with contextlib.closing(source):
        group = source.dataset
    if leaf(name) in group.nodes and conventions.describes_axes(group):
        raise NeighbourError(
            f"the group around {target.label} describes its axes, and would be left wrong.",
            f"Convert the whole file, with {RULE(f'{name}=ORDER', quoted=True)}, "
            "so that the rest follows.",
        )
    if suspects := conventions.left_stale(group, leaf(name)):
        warn(
            f"within /{parent(name)}, {listing(suspects, 40)}: may describe the axes of "
            f"{leaf(name)}, but left as before."
        )
