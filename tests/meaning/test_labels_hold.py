"""No job writes a false label: every kind of source, a random mix of steps, and every target.

Each value must have the same coordinates and the same physical value before and after, as the
field's own readers show them. A label may be absent if a warning names it, or if the target keeps
it in attributes from which the way back restores it. A job may be refused, but most must succeed.
"""

import os
import random
import re
from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import pytest

from tests.meaning.readers import READERS, read
from tests.meaning.sources import KINDS
from tests.support import tune
from tpose import cli

NAMED = {  # the words by which a warning names each label
    "east north": r"on the map|left out: .*\b(x|y|lat|lon)\b",
    "crs": r"on the map|\b(crs|CRS|spatial_ref|lat|lon)\b",
    "right front top heading": "orientation",
    "ra dec": "sky",
    "freq": "freq|CRVAL",
    "date": "time",
    "wavelength": "wavelength",
    "channel": "channel",
    "value": "scale|gain",
    "missing": "missing value|_FillValue",
    "unit": r"\bunits?\b",
    "size": r"spacing|step|size|unit|left out: .*\b[ijkxyz]\b",
    "origin": r"origin|spacing|unit|left out: .*\b[ijkxyz]\b",
}
WORDS = {name: words for names, words in NAMED.items() for name in names.split()}
TOLERANCES = {"east": 1e-3, "north": 1e-3, "ra": 1e-8, "dec": 1e-8, "freq": 1, "value": 1e-4}
TOLERANCES |= {"right": 1e-7, "front": 1e-7, "top": 1e-7, "wavelength": 1e-12}


@dataclass
class Job:
    """A command in the making, and what NumPy makes of the same steps."""

    kind: object
    expected: np.ndarray
    sources: list
    options: list = field(default_factory=list)
    used: set = field(default_factory=set)  # axes that have been cut, since each takes one cut
    dropped: tuple = ()
    has_order: bool = False

    def free_axis(self, rng):
        axis = rng.choice([n for n in range(self.expected.ndim) if n not in self.used])
        self.used.add(axis)
        return axis

    def take(self, axis, positions):
        self.expected = self.expected.take(np.arange(self.expected.shape[axis])[positions], axis)


def join(job, rng):
    """Pieces of the source, shuffled if they know their places, and at times with one missing."""
    axis = rng.randrange(job.expected.ndim)
    length = job.expected.shape[axis]
    edges = [0, 2, length] if length < 6 else [0, 2, 4, length]
    spans = list(pairwise(edges))
    if job.kind.has_origins and len(spans) == 3 and rng.random() < 0.25:
        del spans[1]
    job.sources = [f"piece{first}{job.kind.suffix}" for first, _ in spans]
    for path, span in zip(job.sources, spans, strict=True):
        start = [span[0] if n == axis else 0 for n in range(job.expected.ndim)]
        job.kind.write(path, job.expected.take(range(*span), axis), start)
    job.take(axis, [n for span in spans for n in range(*span)])
    job.options += ["--concat", axis]
    if rng.random() < 0.5:
        rng.shuffle(job.sources)
        job.options.append("--sort")


def cut(job, rng):
    axis = job.free_axis(rng)
    start, stop, step = rng.choice([(1, None, 1), (1, -1, 1), (1, None, 2), (0, 3, 1), (-1, 0, -2)])
    job.options += ["--slice", f"{axis}={start}:{'' if stop is None else stop}:{step}"]
    job.take(axis, slice(start, stop, step))


def listed(job, rng):
    if len(job.used) == job.expected.ndim:
        return
    axis = job.free_axis(rng)
    positions = rng.sample(range(job.expected.shape[axis]), 3)
    job.options += ["--slice", f"{axis}={positions}"]
    job.take(axis, positions)


def plane(job, rng):
    axis = job.free_axis(rng)
    job.options += ["--slice", f"{axis}=2"]
    job.take(axis, [2])
    job.dropped = (axis,)


def flip(job, rng):
    axis = rng.choice([n for n in range(job.expected.ndim) if n not in job.dropped])
    job.options += ["--flip", axis]
    job.take(axis, slice(None, None, -1))


def order(job, rng):
    left = job.expected.squeeze(job.dropped)
    axes = list(range(left.ndim))
    if rng.random() < 0.7:  # most formats pin their first or their last axis
        moved = rng.choice([slice(None), slice(-2, None), slice(-3, None), slice(3)])
        axes[moved] = rng.sample(axes[moved], len(axes[moved]))
    job.options += ["--axes", ",".join(map(str, axes))]
    job.expected, job.dropped, job.has_order = left.transpose(axes), (), True


# Each step, in the order in which a job does them, and the share of jobs that have it.
STEPS = [(join, 0.4), (cut, 0.6), (plane, 0.15), (listed, 0.25), (flip, 0.5), (order, 0.6)]


def traced(whole, stored):
    """For each axis of a result, the source's axis that it was, and the positions taken there."""
    places = np.array(np.unravel_index(stored.astype(int) - whole.flat[0], whole.shape))
    found = {}
    for axis in range(stored.ndim):
        line = places[(slice(None), *(slice(None) if n == axis else 0 for n in range(stored.ndim)))]
        if line.shape[1] > 1:
            (was,) = np.flatnonzero(np.ptp(line, axis=1))
            found[axis] = int(was), line[was]
    return found


def compare_values(before, after):
    """Check the labels of each value, and give the names of those that are absent."""
    truth = dict(before.labels)
    for name, labels in after.labels:
        assert name in truth, f"the source has no {name}"
        for key, found in labels.items():
            meant = truth[name][key]
            if name in TOLERANCES:  # a reader that masks shows NaN, and the label `missing` says so
                is_close = np.isnan(found - meant) or abs(found - meant) <= TOLERANCES[name]
                assert is_close, f"the {name} of {key} was {meant}, and is {found}"
            else:
                assert found == meant, f"the {name} of {key} was {meant}, and is {found}"
    absent = truth.keys() - dict(after.labels).keys()
    assert "value" not in absent or "unit" not in dict(after.labels), "packed numbers have a unit"
    return absent


def compare_axes(before, after):
    """The same for what belongs to an axis, which is all that holds where the specimen turns."""
    absent = set()
    for axis, (was, taken) in traced(before.stored, after.stored).items():
        strides = set(np.diff(taken).tolist())
        if was in before.sizes and axis in after.sizes:
            assert len(strides) == 1, f"axis {axis} is uneven, and has a step"
            unit, size = before.sizes[was]
            meant = pytest.approx(size * abs(min(strides)), rel=1e-4, abs=0)
            assert after.sizes[axis] == (unit, meant), f"the size along axis {axis}"
        elif was in before.sizes and axis not in after.positions:
            absent.add("size")
        if was in before.positions and axis in after.positions:
            meant, found = before.positions[was][taken], after.positions[axis]
            is_mirrored = max(strides) < 0 and found[1] > found[0]  # in place
            np.testing.assert_allclose(found[::-1] if is_mirrored else found, meant, 1e-5)
        elif was in before.positions:
            absent.add("origin")
        if axis in after.headings:
            assert was in before.headings, "the source has no orientation"
            meant = before.headings[was] * np.sign(min(strides))
            assert after.headings[axis] @ meant > 0.9, f"the heading of axis {axis}"
        elif was in before.headings:
            absent.add("heading")
    return absent


def unexplained(absent, warnings):
    return {name for name in absent if not re.search(WORDS[name], warnings)}


@pytest.fixture
def attempt(capfd):
    """Runs a command, and gives its warnings, or None if it is refused and leaves nothing."""
    tune(resident_memory=lambda: 32 << 20)

    def run(arguments):
        files = os.listdir()
        capfd.readouterr()
        status = cli.run([*map(str, arguments), "--quiet"])
        said = capfd.readouterr().err
        if status == 0:
            return said
        assert status in (1, 2)
        assert re.search(r"^tpose: .*\n.+\n$", said, re.MULTILINE), said
        assert "Error" not in said, said
        assert os.listdir() == files
        return None

    return run


def check_one_job(attempt, kind, before, source, suffix, rng):
    """Gives "refused", "warned" if a label is left out by name, or "whole"."""
    job, target = Job(kind, kind.whole(), [source]), f"result{suffix}"
    for step, share in STEPS:
        if rng.random() < share:
            step(job, rng)
    paths = ["-o", target, *job.sources] if len(job.sources) > 1 else [source, target]
    command = f"tpose {' '.join(map(str, [*paths, *job.options]))}"
    if (warnings := attempt([*paths, *job.options])) is None:
        return "refused"
    try:
        after = read(target)
        if job.has_order:
            np.testing.assert_array_equal(after.stored.squeeze(), job.expected)
        else:  # the target's format chooses the order
            assert sorted(after.stored.flat) == sorted(job.expected.flat)
        absent = compare_values(before, after) | compare_axes(before, after)
        if silent := unexplained(absent, warnings):
            was = traced(before.stored, after.stored)
            axes = sorted(range(after.stored.ndim), key=lambda n: was[n][0] if n in was else -1)
            way_back = [target, f"back{kind.suffix}", "--axes", ",".join(map(str, axes))]
            if (more := attempt(way_back)) is None:  # NIfTI needs a new axis for a dropped one
                more = attempt(way_back[:2])
            assert more is not None, f"{silent} are absent, and the way back is refused"
            back = read(way_back[1])
            lost = silent & (compare_values(before, back) | compare_axes(before, back))
            assert not unexplained(lost, more), f"{lost} are lost without a warning"
            return "whole" if not lost and silent == absent else "warned"
    except Exception as error:
        error.add_note(f"{command}\n{warnings}")
        raise
    return "warned" if absent else "whole"


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.long) for n in range(1, 11))]
)
@pytest.mark.parametrize("name", KINDS)
def test_every_label_holds_or_is_left_out_by_name(name, seed, attempt, tmp_path, monkeypatch):
    kind = KINDS[name]
    source = str(tmp_path / f"whole{kind.suffix}")
    kind.write(source, kind.whole(), [0] * len(kind.shape))
    before, outcomes = read(source), Counter()
    assert before.labels or before.sizes
    for n, suffix in enumerate([*READERS, *[kind.suffix] * 3]):
        (tmp_path / str(n)).mkdir()
        monkeypatch.chdir(tmp_path / str(n))
        rng = random.Random(f"{name} {seed} {n}")
        outcomes[check_one_job(attempt, kind, before, source, suffix, rng)] += 1
    # Refusals and warnings alone must not pass. Many formats have no place for another's labels.
    assert outcomes["refused"] < outcomes.total() / 2, outcomes
    assert outcomes["whole"], outcomes  # few, since a list of positions ends a frame in any format
    # Within its own format, a crop is never refused and loses nothing.
    monkeypatch.chdir(tmp_path)
    assert attempt([source, f"crop{kind.suffix}", "--slice", "1:,1:,1:"]) is not None
    crop = read(f"crop{kind.suffix}")
    assert not compare_values(before, crop) | compare_axes(before, crop)


@pytest.mark.parametrize("name", KINDS)
def test_every_label_holds_in_the_pieces_of_a_split(name, attempt):
    kind, rng, done = KINDS[name], random.Random(name), 0
    kind.write(source := f"whole{kind.suffix}", kind.whole(), [0] * len(kind.shape))
    before = read(source)
    for axis in range(len(kind.shape)):
        job = Job(kind, kind.whole(), [source])
        if rng.random() < 0.5:
            flip(job, rng)
        size = (kind.shape[axis] + 1) // 2
        options = [*job.options, "--split", f"{axis}={size}"]
        if (warnings := attempt([source, f"{axis}_{{}}{kind.suffix}", *options])) is None:
            continue
        after, done = read(f"{axis}_1{kind.suffix}"), done + 1
        job.take(axis, slice(size, None))
        np.testing.assert_array_equal(after.stored.squeeze(), job.expected.squeeze())
        absent = compare_values(before, after) | compare_axes(before, after)
        assert not unexplained(absent, warnings), options
    assert done >= 2


@pytest.mark.parametrize("name", KINDS)
def test_every_label_holds_in_a_bin(name, attempt):
    """The values rise evenly, so the mean of three is the middle one, and must have its labels."""
    kind, rng, done = KINDS[name], random.Random(name), 0
    kind.write(source := f"whole{kind.suffix}", kind.whole(), [0] * len(kind.shape))
    before = read(source)
    for axis, length in enumerate(kind.shape):
        first = 1 + (length - 1) % 3  # a source's missing value lies at its start
        job, target = Job(kind, kind.whole(), [source]), f"{axis}{kind.suffix}"
        job.take(axis, slice(first + 1, None, 3))
        if rng.random() < 0.5:
            flip(job, rng)
        options = [*job.options, "--slice", f"{axis}={first}:", "--bin", f"{axis}=3"]
        if length < 4 or (warnings := attempt([source, target, *options])) is None:
            continue
        after, done = read(target), done + 1
        np.testing.assert_array_equal(after.stored.squeeze(), job.expected.squeeze())
        absent = compare_values(before, after) | compare_axes(before, after)
        assert not unexplained(absent, warnings), options
    assert done >= 2
