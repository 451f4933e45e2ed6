"""What a job will do, how far it is, and what it did."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from tpose.axes.permutation import Permutation
from tpose.core.box import Shape
from tpose.core.errors import brief, listing
from tpose.core.model import ArrayInfo
from tpose.core.sizes import format_size
from tpose.engine.transfer import Transfer
from tpose.job.prepare import Job
from tpose.job.run import Outcome
from tpose.planning import costs
from tpose.planning.layouts import Form, collapsed_form, layout_name


@dataclass(frozen=True)
class ArrayPlan(Transfer):
    """The plan for one array."""

    @property
    def permutation(self) -> Permutation:
        """Of the source's axes, or of their parts. New axes count on from the last."""
        return self.axes.permutation

    @property
    def expanded(self) -> Shape:
        """The shape that `permutation` applies to."""
        return self.axes.parts_shape(self.source.shape)

    @property
    def form(self) -> Form:
        """The permutation with neighbouring axes merged."""
        stored, sources = self.source.order, self.axes.part_sources
        places = [len(stored) if axis is None else stored.index(axis) for axis in sources]
        order = tuple(sorted(range(len(places)), key=places.__getitem__))
        size, target_order = self.target.dtype.itemsize, self.merge.parts_order(self.target.order)
        return collapsed_form(self.expanded, size, self.permutation, order, target_order)

    @property
    def layout(self) -> str | None:
        """Such as "NCHW to NHWC", where the axes' own names or extents do not speak against it."""
        names = self.source.names
        if any(names):
            letters = [name.upper() for name in names if name and len(name) == 1]
            if len(letters) != len(self.permutation) or self.permutation.is_identity:
                return None
            return f"{''.join(letters)} to {''.join(self.permutation.apply(letters))}"
        return layout_name(self.expanded, self.permutation)

    def to_dict(self) -> dict[str, Any]:
        """As plain values, for JSON."""
        form = asdict(self.form)
        return {
            "name": self.name,
            "target_name": self.target_name,
            "source": describe_array(self.source),
            "target": describe_array(self.target),
            "axes": self.permutation.axes,
            "layout": self.layout,
            "kernel": form.pop("kernel"),
            "collapsed": form,
            "passes": [
                {
                    "block": each.block,
                    "blocks": costs.count(each.shape, each.block),
                    "bytes_read": each.bytes_read,
                    "bytes_written": each.bytes_written,
                }
                for each in self.passes
            ],
            "other_files": self.other_files,
            "changed": self.source.changed,
        }

    def rows(self) -> Iterator[tuple[str, str]]:
        """As labelled lines."""
        yield "from", summarise(self.source)
        yield "to", summarise(self.target)
        if self.source.changed:
            yield "values", self.source.changed
        if self.permutation.is_identity:
            yield "axes", "kept as they are"
        else:
            spelled = (str(a) if a < self.source.ndim else "new" for a in self.permutation)
            yield "axes", ",".join(spelled) + (f" ({self.layout})" if self.layout else "")
        form = self.form
        if form.shape:
            axes = ",".join(map(str, form.axes))
            yield "collapsed", f"{form.shape} by {axes}, {form.itemsize}-byte items"
        yield "kernel", form.kernel
        for number, each in enumerate(self.passes, 1):
            blocks = _counted(costs.count(each.shape, each.block), "block")
            moved = (
                f"reads {format_size(each.bytes_read)}, writes {format_size(each.bytes_written)}"
            )
            yield f"pass {number}", f"{blocks} of {each.block}; {moved}"
        for path in self.other_files:
            yield "also reads", path


@dataclass(frozen=True)
class Plan:
    """What `convert` would do. It prints as a table."""

    source: str
    target: str
    format: str
    arrays: tuple[ArrayPlan, ...]
    device: str
    threads: int
    memory: int  # the expected peak
    memory_cap: int
    warnings: tuple[str, ...]

    @property
    def changed(self) -> dict[str, str]:
        """The arrays whose values are not those in the files, each with what was done to it."""
        return {each.name: each.source.changed for each in self.arrays if each.source.changed}

    @property
    def passes(self) -> int:
        """The most passes that any array takes."""
        return max((len(array.passes) for array in self.arrays), default=0)

    @property
    def nbytes(self) -> int:
        """The size of the values, uncompressed."""
        return sum(array.target.nbytes for array in self.arrays)

    @property
    def bytes_read(self) -> int:
        """In all passes, uncompressed."""
        return sum(each.bytes_read for array in self.arrays for each in array.passes)

    @property
    def bytes_written(self) -> int:
        """In all passes, uncompressed."""
        return sum(each.bytes_written for array in self.arrays for each in array.passes)

    @property
    def scratch(self) -> int:
        """The most scratch space in use at one time."""
        return max((array.scratch for array in self.arrays), default=0)

    def to_dict(self) -> dict[str, Any]:
        """As plain values, for JSON."""
        totals = ("passes", "nbytes", "bytes_read", "bytes_written", "scratch", "changed")
        return {
            **vars(self),
            "arrays": [array.to_dict() for array in self.arrays],
            **{name: getattr(self, name) for name in totals},
        }

    def lines(self) -> list[str]:
        """The table, without the warnings."""
        rows = [("source", self.source), ("target", f"{self.target} ({self.format})")]
        for array in self.arrays:
            if len(self.arrays) == 1:
                rows += array.rows()
            elif array.permutation.is_identity and array.source.chunks == array.target.chunks:
                rows.append(("copy", f"{array.name}: {summarise(array.target)}"))
                rows += [("  values", array.source.changed)] if array.source.changed else []
                rows += [("  also reads", path) for path in array.other_files]
            else:
                rows += [("array", array.name), *((f"  {k}", v) for k, v in array.rows())]
        moved = f"{format_size(self.bytes_read)} read, {format_size(self.bytes_written)} written"
        peak, cap = format_size(self.memory), format_size(self.memory_cap)
        rows += [
            ("in all", f"{_counted(self.passes, 'pass', 'es')}, {moved}"),
            ("memory", f"up to {peak}; the cap is {cap}"),
            ("scratch", format_size(self.scratch) if self.scratch else "none"),
            ("device", f"{self.device}, {_counted(self.threads, 'thread')}"),
        ]
        width = max(len(label) for label, _ in rows)
        return [f"{label:{width}}  {text}" for label, text in rows]

    def __str__(self) -> str:
        return "\n".join([*self.lines(), *(f"warning: {text}" for text in self.warnings)])

    __repr__ = __str__


@dataclass(frozen=True)
class Report:
    """What `convert` did."""

    plan: Plan
    seconds: float
    verified: bool
    warnings: tuple[str, ...]
    resumed: int = 0  # bytes, over all passes, that an earlier run had moved

    @property
    def nbytes(self) -> int:
        """The size of the values, uncompressed."""
        return self.plan.nbytes

    @property
    def changed(self) -> dict[str, str]:
        """As in the plan."""
        return self.plan.changed

    def to_dict(self) -> dict[str, Any]:
        """The plan's values and the report's own, for JSON."""
        own = {name: value for name, value in vars(self).items() if name != "plan"}
        return {**self.plan.to_dict(), **own}

    def __str__(self) -> str:
        plan, arrays = self.plan, self.plan.arrays
        if len(arrays) == 1:
            before, after = arrays[0].source, arrays[0].target
            what = f"{before.true_shape} -> {after.true_shape} {brief(after.type_label, 40)}"
        else:
            moved = [array.name for array in arrays if not array.permutation.is_identity]
            shown = f" ({listing(moved, 4)})" if moved else ""
            what = f"{len(moved)} permuted{shown}, {len(arrays) - len(moved)} copied"
        rate = format_size(plan.nbytes / max(self.seconds, 1e-6))
        parts = [what, f"{format_size(plan.nbytes)} in {self.seconds:.2f} s ({rate}/s)"]
        for change in dict.fromkeys(plan.changed.values()):
            names = [name for name, own in plan.changed.items() if name and own == change]
            parts.append(f"{listing(names, 4)} {change}".strip())
        if self.resumed:
            parts.append("resumed")
        if self.verified:
            parts.append("verified")
        return f"{plan.target}: {', '.join(parts)}"

    __repr__ = __str__


def plan_of(job: Job) -> Plan:
    """A prepared job, as the library shows it."""
    task = job.task
    return Plan(
        job.source.label,
        task.target.label,
        task.target.format.name,
        tuple(ArrayPlan(**vars(array)) for array in job.arrays),
        task.executor.device,
        task.executor.threads,
        job.peak_memory,
        task.options.memory,
        job.warnings,
    )


def report_of(outcome: Outcome) -> Report:
    """A finished job, as the library shows it."""
    job = outcome.job
    verified = job.task.options.verify
    return Report(plan_of(job), outcome.seconds, verified, outcome.warnings, outcome.resumed)


def _counted(count: int, noun: str, plural: str = "s") -> str:
    return f"{count:,} {noun}{'' if count == 1 else plural}"


def describe_array(info: ArrayInfo) -> dict[str, Any]:
    """An array's description as plain values."""
    return {
        "shape": info.true_shape,
        "dtype": info.type_label,
        "nbytes": info.nbytes,
        "names": info.names if any(info.names) else None,
        "order": "F" if info.fortran else "C",
        "chunks": info.chunks,
        "shards": info.shards,
        "compression": info.compression and str(info.compression),
    }


def summarise(info: ArrayInfo) -> str:
    """An array's description in one line."""
    shape = str(info.true_shape)
    if any(info.names):
        pairs = zip(info.names, info.shape, strict=True)
        shape = f"({', '.join(f'{name}: {n}' if name else str(n) for name, n in pairs)})"
    parts = [
        f"{shape} {brief(info.type_label, 60)}",
        format_size(info.nbytes),
        "Fortran order" if info.fortran else None,
        info.chunks and f"chunks {info.chunks}",
        info.shards and f"shards {info.shards}",
        info.compression and str(info.compression).replace("none", "uncompressed"),
    ]
    return ", ".join(part for part in parts if part)
