"""What a job does to one array, in words and as plain values for JSON."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from tpose.axes.permutation import Permutation
from tpose.core.access import Access
from tpose.core.box import Shape
from tpose.core.frozen import frozen
from tpose.core.positions import Binned, Picked, Positions, is_falling, unbinned
from tpose.core.sizes import format_size
from tpose.engine.transfer import Transfer
from tpose.planning import costs
from tpose.planning.layouts import CollapsedForm, collapsed_form, layout_name
from tpose.text.arrays import counted, describe_array, summarise

_SHOWN = 8  # positions of a list


@frozen
class ArrayPlan(Transfer):
    """The plan for one array.

    `name` and `target_name` are its paths in the two files, and `source` and `target` describe it
    there, with `shape`, `dtype`, `names`, `chunks` and `attrs`. `passes` has one entry for each
    pass over its values.
    """

    @property
    def changed(self) -> str | None:
        """Such as "unpacked to float32", or None if every bit of the values is kept."""
        changes = (
            str(each) for each in (self.source.changed, self.axes.reduction, self.step) if each
        )
        return ", ".join(changes) or None

    @property
    def permutation(self) -> Permutation:
        """The permutation of the source's axes, or of their parts. New axes are numbered last."""
        return self.axes.permutation

    @property
    def expanded(self) -> Shape:
        """The shape that `permutation` applies to."""
        return self.axes.parts_shape(self.source.shape)

    @property
    def form(self) -> CollapsedForm:
        """The permutation with neighbouring axes merged, as the kernel sees it."""
        stored, sources = self.source.order, self.axes.part_sources
        places = [len(stored) if axis is None else stored.index(axis) for axis in sources]
        order = tuple(sorted(range(len(places)), key=places.__getitem__))
        size, target_order = self.block_type.itemsize, self.merge.parts_order(self.target.order)
        return collapsed_form(self.expanded, size, self.permutation, order, target_order)

    @property
    def layout(self) -> str | None:
        """Such as "NCHW to NHWC": from one-letter axis names or, with no names, by a guess."""
        if self.axes.reshapes:
            return None
        if not any(self.source.names):
            has_new_axis = None in self.axes.part_sources  # which is no channel or depth
            return None if has_new_axis else layout_name(self.expanded, self.permutation)
        letters = [name.upper() for name in self.source.names if name and len(name) == 1]
        if len(letters) != len(self.permutation) or self.permutation.is_identity:
            return None
        return f"{''.join(letters)} to {''.join(self.permutation.apply(letters))}"

    @property
    def layout_is_guess(self) -> bool:
        """Whether `layout` rests on the shape alone, as neither the file nor the order names it."""
        if self.layout is None or any(self.source.names):
            return False
        return not self.layout.endswith(" " + "".join(n or "?" for n in self.axes.names).upper())

    @property
    def steps(self) -> tuple[str, ...]:
        """What is done to its axes, in order, such as ("sliced", "permuted")."""
        axes, split = self.axes, self.axes.split(self.source.shape)
        of_parts = (taken for cuts in axes.part_cuts if cuts for taken in cuts.taken)
        read = axes.positions_read(self.source.shape)
        pairs = zip(read, self.source.shape, strict=True)
        is_cut = any(isinstance(taken, range) and len(taken) < n for taken, n in pairs)
        dropped = (n for n, parts in enumerate(split) if not parts and n not in axes.uneven_axes)
        kinds = {
            "sliced": is_cut or bool(axes.part_cuts) or any(True for _ in dropped),
            "flipped": any(map(_is_flip, (*read, *of_parts))),
            "picked": any(isinstance(taken, Picked) for taken in read),
            "binned": any(isinstance(taken, Binned) for taken in axes.ranges),
            "split": any(len(parts) > 1 for parts in split),
            "permuted": bool(axes.added) or not self.permutation.is_identity,
            "merged": bool(axes.groups),
        }
        return tuple(kind for kind, applies in kinds.items() if applies)

    def selection(self) -> str:
        """What is taken from the source, such as "time=0:100, lat flipped"."""
        pairs = zip(self.axes.positions(self.source.shape), self.source.shape, strict=True)
        split, phrases = self.axes.split(self.source.shape), []
        for axis, (positions, length) in enumerate(pairs):
            name, taken = self.source.names[axis] or f"axis {axis}", unbinned(positions)
            if isinstance(taken, Picked):
                phrases.append(f"{name}={_as_list(taken)}")
            elif not split[axis] and len(taken) == 1 and (self.axes.selects or length > 1):
                phrases.append(f"{name}={taken.start}")
            elif _is_flip(taken) and len(taken) == length:
                phrases.append(f"{name} flipped")
            elif taken != range(length):
                phrases.append(f"{name}={_as_slice(taken)}")
            if isinstance(positions, Binned):
                phrases.append(f"{name} in bins of {positions.size}")
            if self.axes.part_cuts and (cuts := self.axes.part_cuts[axis]):
                index = ", ".join(map(_as_slice, cuts.taken))
                phrases.append(f"[{index}] of {name} split as {cuts.lengths}")
        return ", ".join(phrases)

    def order(self) -> str:
        """The new order by the source's axis numbers, or by lengths where axes split or merge.

        Examples are "0,2,3,1" and "3 (14 16) (14 16) -> (14 14) (16 16 3)". It is empty if the
        axes keep their order.
        """
        axes, lengths = self.axes, self.expanded
        if {"split", "merged"} & set(self.steps):
            before = (_group(parts) for parts in axes.split(self.source.shape) if parts)
            after = (_group([lengths[part] for part in parts]) for parts in axes.target_parts)
            return f"{' '.join(before)} -> {' '.join(after)}"
        if "permuted" not in self.steps:
            return ""
        return ",".join("new" if axis is None else str(axis) for axis in axes.sources)

    def rows(self) -> Iterator[tuple[str, str]]:
        """All the detail, as labelled lines."""
        yield "from", summarise(self.source)
        yield "to", summarise(self.target)
        if self.changed:
            yield "values", self.changed
        if selection := self.selection():
            yield "takes", selection
        yield "axes", (self.order() or "kept in their order") + self._layout_note()
        collapsed = self.form
        if collapsed.shape:
            axes = ",".join(map(str, collapsed.axes))
            yield "collapsed", f"{collapsed.shape} by {axes}, {collapsed.itemsize}-byte items"
        yield "kernel", collapsed.kernel
        for number, each in enumerate(self.passes, 1):
            blocks = counted(costs.count(each.shape, each.block), "block")
            read, written = format_size(each.bytes_read), format_size(each.bytes_written)
            yield f"pass {number}", f"{blocks} of {each.block}; reads {read}, writes {written}"
        if self.passes:
            ends = {"read": self.passes[0].source, "written": self.passes[-1].target}
            if handled := [f"{verb} {_handling(end)}" for verb, end in ends.items() if end.chunks]:
                yield "chunks", ", ".join(handled)
        for path in self.other_files:
            yield "also reads", path

    def _layout_note(self) -> str:
        if not self.layout_is_guess:
            return f" ({self.layout})" if self.layout else ""
        if any(self.axes.names):  # the user has called the axes something else
            return ""
        return f" (perhaps {self.layout}; a guess, since the axes have no names)"

    def to_dict(self) -> dict[str, Any]:
        """As plain values, for JSON."""
        collapsed, axes, shape = asdict(self.form), self.axes, self.source.shape
        of_parts = [
            [{"length": n, **_as_json(r)} for n, r in zip(cuts.lengths, cuts.taken, strict=True)]
            if cuts
            else None
            for cuts in axes.part_cuts
        ]
        return {
            "name": self.name,
            "target_name": self.target_name,
            "source": describe_array(self.source),
            "target": describe_array(self.target),
            "steps": self.steps,
            "changed": self.changed,
            "selection": list(map(_as_json, axes.positions(shape))) if axes.selects else None,
            "part_selection": of_parts or None,
            "split": axes.split(shape) if axes.factors else None,
            "axes": self.permutation.axes,
            "merge": axes.groups or None,
            "layout": self.layout,
            "layout_is_guess": self.layout_is_guess,
            "kernel": collapsed.pop("kernel"),
            "collapsed": collapsed,
            "passes": [
                {
                    "block": each.block,
                    "blocks": costs.count(each.shape, each.block),
                    "bytes_read": each.bytes_read,
                    "bytes_written": each.bytes_written,
                    "chunks_read": _handling(each.source),
                    "chunks_written": _handling(each.target),
                }
                for each in self.passes
            ],
            "other_files": self.other_files,
        }


def _handling(end: Access) -> str | None:
    """Whether compiled code takes many chunks at a time. None if the storage has no chunks."""
    return ("in batches" if end.batched else "one by one") if end.chunks else None


def _is_flip(taken: range | Picked) -> bool:
    return isinstance(taken, range) and is_falling(taken)


def _as_list(taken: Picked) -> str:
    shown = ",".join(map(str, taken.array[:_SHOWN]))
    return f"[{shown}]" if len(taken) <= _SHOWN else f"[{shown},...] ({len(taken):,} positions)"


def _as_json(taken: Positions) -> dict[str, Any]:
    if isinstance(taken, Binned):
        return _as_json(taken.taken) | {"bin": taken.size}
    if isinstance(taken, Picked):
        return {"first": taken.array[:_SHOWN].tolist(), "count": len(taken), "digest": taken.digest}
    return {"start": taken.start, "step": taken.step, "count": len(taken)}


def _as_slice(taken: range) -> str:
    """Positions as `--slice` spells them."""
    if not taken:
        return "0:0"
    stop = taken[-1] + (1 if taken.step > 0 else -1)
    step = "" if taken.step == 1 else f":{taken.step}"
    return f"{taken.start}:{stop if stop >= 0 else ''}{step}"


def _group(lengths: Shape | list[int]) -> str:
    text = " ".join(map(str, lengths))
    return text if len(lengths) == 1 else f"({text})"
