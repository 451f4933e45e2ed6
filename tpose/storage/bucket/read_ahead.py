"""Guesses from the reads of a remote file's headers which bytes will be wanted next.

| Reads that miss the cache | What is fetched |
|---|---|
| follow each other closely | one range, which doubles each time |
| lie at even steps, as a TIFF's pages do | the next headers, twice as many each time |
| show no pattern | a few KiB |
"""

from __future__ import annotations

from tpose.core.sizes import KIB, MIB

BLOCK = 2 * KIB  # the unit of the cache
LEAST, MOST = 8 * KIB, 2 * MIB  # of one range
_MANY = 256  # headers: the most that are fetched at a time, and that may waste room in the cache


class ReadAhead:
    """The pattern of one file's reads. Threads may confuse it, which costs only requests."""

    def __init__(self) -> None:
        self._last_read = self._last_miss = self._misses = 0
        self._step = self._headers = 0  # from the miss before the last, and how many it predicted
        self._length = KIB  # of a header: how far reads have gone on from a miss
        self._run = self._fetched_to = 0  # of the last range
        self._near = 0  # misses in a row that came shortly after the range before them

    def note(self, start: int, stop: int) -> None:
        """Call after each read."""
        self._last_read = start
        if self._misses and stop - self._last_miss <= LEAST:
            self._length = max(self._length, stop - self._last_miss)

    def after_miss(self, offset: int, count: int) -> tuple[range, int]:
        """The offsets to fetch from, of which `offset` is the first, and the bytes from each."""
        step, gap = offset - self._last_miss, offset - self._fetched_to
        is_next = offset - self._last_read > 2 * step // 3  # no header lay between the two misses
        is_even = step == self._step > 0 and is_next and gap > BLOCK and count <= LEAST
        is_near = 0 <= gap < (LEAST + BLOCK if self._run <= LEAST else 4 * LEAST)
        self._step, self._misses = step, self._misses + 1
        self._near = self._near + 1 if is_near else 0
        # The first short gaps do not count, since reading across them would hide an even step.
        goes_on = is_near and (self._near > 3 or gap <= BLOCK)
        if is_even:
            self._headers = min(_MANY, max(4, 2 * self._headers))
            offsets = range(offset, offset + self._headers * step, step)
            self._last_miss = offsets[-1]
            return offsets, max(count, self._length)
        least = LEAST if goes_on or self._misses < _MANY else self._length
        self._run = min(MOST, max(least, 2 * self._run * goes_on))
        self._headers, self._last_miss = 0, offset
        self._fetched_to = offset + max(self._run, count)
        return range(offset, offset + 1), max(self._run, count)
