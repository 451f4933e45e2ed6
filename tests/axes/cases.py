"""Random slices and patterns, each with the text for tpose and what NumPy and einops need."""

import math

import numpy as np


def random_slice(rng, extent):
    """Never empty, with ends that may lie beyond the axis or count from its end."""
    while True:
        start, stop = (rng.choice([None, rng.randint(-extent - 2, extent + 2)]) for _ in range(2))
        found = slice(start, stop, rng.choice([None, None, 1, 2, 3, 7, -1, -1, -2, -5]))
        if range(extent)[found]:
            return found


def random_index(rng, shape):
    """A basic index, perhaps with integers, `...` and new axes."""
    items = [rng.randrange(-n, n) if rng.random() < 0.15 else random_slice(rng, n) for n in shape]
    first = rng.randint(0, len(items))
    if rng.random() < 0.4:
        items[first : rng.randint(first, len(items))] = [...]
    elif rng.random() < 0.3:
        del items[max(1, first) :]
    if rng.random() < 0.2:
        items.insert(rng.randint(0, len(items)), None)
    return tuple(items)


def spelled(index):
    """An index as it is typed between NumPy's brackets."""

    def item(each):
        if not isinstance(each, slice):
            return "..." if each is ... else str(each)
        return ":".join("" if n is None else str(n) for n in (each.start, each.stop, each.step))

    return ", ".join(map(item, index))


def random_pattern(rng, shape):
    """A pattern with inline lengths, the same without them, and the lengths."""
    left, lengths, letters = [], {}, iter("abcdefghijklmnopqrstuvwxyz")
    for extent in shape:
        parts = []
        while len(parts) < 2 and rng.random() < 0.4:
            rest = extent // math.prod(parts)
            parts.append(rng.choice([n for n in range(1, rest + 1) if rest % n == 0]))
        names = [next(letters) + "x" for _ in range(len(parts) + 1)]
        lengths |= zip(rng.sample(names, len(parts)), parts, strict=True)
        left.append([] if extent == 1 and not parts and rng.random() < 0.5 else names)
    whole = [n for n, names in enumerate(left) if len(names) == 1]
    if rng.random() < 0.3:
        first = last = rng.choice([*whole, len(left)])
        while last in whole and rng.random() < 0.7:
            last += 1
        left[first:last] = [["..."]]
    names = [name for axis in left for name in axis]
    rng.shuffle(names)
    right = []
    while names:
        count = rng.choice([0, 1, 1, 1, 1, 2, 2, 3])
        right.append(names[:count])
        del names[:count]

    def side(axes, inline):
        words = [[f"{n}={inline[n]}" if n in inline else n for n in axis] for axis in axes]
        return " ".join(
            axis[0] if len(axis) == 1 else f"({' '.join(axis)})" if axis else unit for axis in words
        )

    unit = rng.choice(["1", "()"])
    after = side(right, {})
    return f"{side(left, lengths)} -> {after}", f"{side(left, {})} -> {after}", lengths


def rearranged(array, pattern, lengths):
    """What einops makes of an array."""
    import einops

    return einops.rearrange(np.asarray(array), pattern, **lengths)
