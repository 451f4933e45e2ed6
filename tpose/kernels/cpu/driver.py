"""The numba kernel: walks the tiles of a copy, prefetches ahead, and writes whole cache lines.

It serves every item size and shape, so it is compiled only once; see `kernels/programs.py`.
"""

from __future__ import annotations

from typing import Any

import numba

from tpose.kernels.cpu import fields as f
from tpose.kernels.cpu import intrinsics as cpu
from tpose.kernels.cpu.intrinsics import words

_inline = numba.njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True)

_LEAST_SHARE, _MOST_SHARE = 32 << 10, 16 << 20  # bytes that a thread claims at a time
_TURN = 256 << 20  # bytes after which the caller gets a turn, to see signals
# A thread that waits keeps its core for some 30 µs, and then offers it to others between polls.
_BUSY_POLLS = 1000
_IDLE_POLLS = 1500  # after which a helper goes back to sleep: about 0.2 ms
_RUNS_AHEAD = 4  # runs by which the prefetch of a run's partial lines leads its writing
_STORES_AHEAD = 2  # the same for all of its lines, where they are written through the cache
_LARGEST_TRANSFER = 1 << 30  # macOS refuses a read or a write of 2 GiB


@_inline
def _copy_short(target: int, source: int, count: int) -> None:
    """Copy fewer than 64 bytes with overlapping moves."""
    if count >= 16:
        cpu.copy16(target, source)
        if count > 32:
            cpu.copy16(target + 16, source + 16)
            cpu.copy16(target + count - 32, source + count - 32)
        cpu.copy16(target + count - 16, source + count - 16)
    elif count >= 4:
        cpu.copy4(target, source)
        if count > 8:
            cpu.copy4(target + 4, source + 4)
            cpu.copy4(target + count - 8, source + count - 8)
        cpu.copy4(target + count - 4, source + count - 4)
    elif count > 0:
        cpu.copy1(target, source)
        cpu.copy1(target + (count >> 1), source + (count >> 1))
        cpu.copy1(target + count - 1, source + count - 1)


@_inline
def _prefetch_ends(start: int, length: int, overlapping: Any) -> None:
    """Prefetch the cache lines that a run only partly covers.

    Such a line must be read before it is written, and non-temporal stores would wait for that.
    """
    _, after_another, before_another = overlapping
    if not after_another and start & (f.LINE - 1):
        cpu.prefetch_to_write(start)
    if not before_another and (start + length) & (f.LINE - 1):
        cpu.prefetch_to_write(start + length)


@_inline
def _write(
    shape: Any, target: int, source: int, stream: int, overlapping: Any, ahead: Any, fetched: int
) -> int:
    """Write a strip's runs, and prefetch the lines in `ahead` from number `fetched` on.

    Where tiles overlap, `overlapping` has the bytes from one tile to the next, and whether there is
    a tile before this one and after it. `ahead` has the next tile's source, lines and line count.
    """
    runs, count, length = words(shape[f.RUNS]), shape[f.RUNS + 1], shape[f.RUN_BYTES]
    step, after_another, before_another = overlapping
    next_source, lines, line_count = ahead
    rate = ((line_count - fetched) << f.FRACTION) // (count * (length // f.LINE + 1))
    rate = min(rate, 1 << f.FRACTION)
    fetched <<= f.FRACTION
    for run in range(count):
        into = target + runs[2 * run + 1]
        back = source + runs[2 * run] - into
        end = into + length
        later = runs[2 * min(run + _STORES_AHEAD, count - 1) + 1] - runs[2 * run + 1]
        if before_another:
            end = (into + step + f.LINE - 1) & -f.LINE
        if not (after_another and before_another) and run + _RUNS_AHEAD < count:
            soon = target + runs[2 * (run + _RUNS_AHEAD) + 1]
            _prefetch_ends(soon, length, overlapping)
        line = min(end, (into + f.LINE - 1) & -f.LINE)
        if not after_another:
            _copy_short(into, into + back, line - into)
        while line + f.LINE <= end:
            cpu.prefetch(next_source + words(lines)[fetched >> f.FRACTION])
            fetched += rate
            if stream:
                cpu.stream_line(line, line + back)
            else:
                cpu.prefetch_to_write(line + later)
                cpu.copy_line(line, line + back)
            line += f.LINE
        _copy_short(line, line + back, end - line)
    return fetched >> f.FRACTION


@_inline
def _loop(table: int, index: int) -> Any:
    return words(table + 8 * (f.FIRST_LOOP + index * f.LOOP_LENGTH))


@_inline
def _locate(table: int, counters: Any, source: int, target: int) -> tuple[int, int, int]:
    """The addresses of a tile's record, source and target."""
    shape = 0
    for index in range(words(table)[f.LOOPS]):
        loop = _loop(table, index)
        source += counters[index] * loop[f.SOURCE_STEP]
        target += counters[index] * loop[f.TARGET_STEP]
        if counters[index] == loop[f.EXTENT] - 1:
            shape += loop[f.LAST_SHAPE]
        elif counters[index] == 0:
            shape += loop[f.FIRST_SHAPE]
    return words(table)[f.SHAPES] + 8 * f.SHAPE_LENGTH * shape, source, target


@_inline
def _copy_strip(
    table: int, work: int, record: int, source: int, target: int, overlapping: Any, ahead: Any
) -> None:
    """Move and write a strip, and prefetch its share of the next tile; see `_write`."""
    shape, route, stream = words(record), words(table)[f.ROUTE], words(table)[f.STREAM]
    next_source, lines, line_count = ahead
    if route != f.DIRECT:
        for run in range(min(_RUNS_AHEAD, shape[f.RUNS + 1])):
            soon = target + words(shape[f.RUNS])[2 * run + 1]
            _prefetch_ends(soon, shape[f.RUN_BYTES], overlapping)
    fetched = 0
    if route != f.UNMOVED:
        # Half of the lines are prefetched during the move, and half during the write.
        share = (line_count << f.FRACTION) >> (route == f.STAGED)
        rate = min(share // shape[f.MOVE_STEPS], shape[f.MOVE_FETCHES] << f.FRACTION)
        stage = work + f.STAGE if route == f.STAGED else target
        cpu.move(shape[f.MOVER], record, source, stage, next_source, lines, rate)
        source, fetched = stage, rate * shape[f.MOVE_STEPS] >> f.FRACTION
    if route != f.DIRECT:
        fetched = _write(shape, target, source, stream, overlapping, ahead, fetched)
    for line in range(fetched, line_count):
        cpu.prefetch(next_source + words(lines)[line])


@numba.njit(error_model="numpy", no_cpython_wrapper=True)
def _copy_tiles(table: int, work: int, source: int, target: int, first: int, last: int) -> None:
    head, counters = words(table), words(work)
    if head[f.ROUTE] == f.CALLS:
        for tile in range(first, last):
            call = _loop(table, tile)
            taken, into = source + call[f.FROM_OFFSET], target + call[f.INTO_OFFSET]
            call[f.RETURNED] = cpu.cast(call[f.FUNCTION], call[f.ARGUMENT], taken, into)
        return
    overlap = head[f.OVERLAP_LOOP]
    source += head[f.SOURCE_ORIGIN]
    target += head[f.TARGET_ORIGIN]
    rest = first
    for index in range(head[f.LOOPS]):
        rest, counters[index] = divmod(rest, _loop(table, index)[f.EXTENT])
    following = _locate(table, counters, source, target)

    for tile in range(first, last):
        record, taken, into = following
        shape = words(record)
        overlapping = (0, False, False)
        if overlap >= 0:
            loop, place = _loop(table, overlap), counters[overlap]
            overlapping = (loop[f.TARGET_STEP], place > 0, place < loop[f.EXTENT] - 1)

        for index in range(head[f.LOOPS]):
            counters[index] += 1
            if counters[index] < _loop(table, index)[f.EXTENT]:
                break
            counters[index] = 0
        following = _locate(table, counters, source, target)
        next_source, lines = following[1], words(following[0])[f.LINES]
        line_count = words(following[0])[f.LINES + 1] if tile + 1 < last else 0

        strips, count, fetched = words(shape[f.STRIPS]), shape[f.STRIPS + 1], 0
        for strip in range(count):
            due = line_count * (strip + 1) // count
            ahead = (next_source, lines + 8 * fetched, due - fetched)
            part, start, place = strips[3 * strip], strips[3 * strip + 1], strips[3 * strip + 2]
            _copy_strip(table, work, part, taken + start, into + place, overlapping, ahead)
            fetched = due


@_inline
def _range(board: int, number: int) -> int:
    return board + 8 * (f.FIRST_RANGE + number * f.RANGE_LENGTH)


@_inline
def _take_shares(board: int, work: int, seat: int) -> bool:
    """Claim tiles of the copy on the board, and copy them. Says whether there were any.

    A thread begins with a range of its own, so that a loop of copies finds the same lines in the
    same core's cache, and then helps with the others. Shares shrink towards the end of a range, so
    that the threads finish together however late they start.
    """
    offer, has_copied = words(board), False
    table, ranges = offer[f.TABLE], min(offer[f.THREADS], f.MOST_RANGES)
    tile_bytes, parts = words(table)[f.TILE_BYTES], offer[f.THREADS] // ranges + 1
    for turn in range(ranges):
        own = _range(board, (seat + turn) % ranges)
        end = words(own)[f.END_TILE]
        while True:
            left = end - cpu.read_atomically(own + 8 * f.NEXT_TILE)
            share = max(left // parts, _LEAST_SHARE // tile_bytes)
            share = max(1, min(share, _MOST_SHARE // tile_bytes))
            first = cpu.add_atomically(own + 8 * f.NEXT_TILE, share) if left > 0 else end
            if first >= end:
                break
            _copy_tiles(table, work, offer[f.FROM], offer[f.INTO], first, min(end, first + share))
            has_copied = True
    return has_copied


@_inline
def _wait(board: int, polls: int) -> int:
    """Let a moment pass between two polls, and count it."""
    if polls < _BUSY_POLLS:
        cpu.pause()
    else:
        cpu.call(words(board)[f.YIELD])
    return polls + 1


def run_tiles(table: int, work: int, source: int, target: int, first: int, threads: int) -> int:
    """Copy tiles from number `first` on, for a while, with up to `threads` threads.

    `source` and `target` say where the arrays' addresses are stored. Returns the number of the
    next tile, or 0 after the last. No helper touches the arrays by then.
    """
    source, target = words(source)[0], words(target)[0]
    tiles, board = words(table)[f.TILES], words(work)[f.BOARD]
    end = min(tiles, first + 1 + _TURN // words(table)[f.TILE_BYTES])
    if threads > 1 and cpu.add_atomically(board + 8 * f.CALLERS, 1):  # another copy has the board
        cpu.add_atomically(board + 8 * f.CALLERS, -1)
        threads = 1
    if threads > 1:
        offer = words(board)
        offer[f.TABLE], offer[f.FROM], offer[f.INTO] = table, source, target
        offer[f.THREADS], ranges = threads, min(threads, f.MOST_RANGES)
        for number in range(ranges):
            each = words(_range(board, number))
            each[f.NEXT_TILE] = first + (end - first) * number // ranges
            each[f.END_TILE] = first + (end - first) * (number + 1) // ranges
        cpu.add_atomically(board + 8 * f.SEATS, threads - 1)
        _take_shares(board, work, 0)
        cpu.add_atomically(board + 8 * f.SEATS, 1 - threads)
        polls = 0
        while cpu.read_atomically(board + 8 * f.SEATED):
            polls = _wait(board, polls)
        cpu.add_atomically(board + 8 * f.CALLERS, -1)
    else:
        _copy_tiles(table, work, source, target, first, end)
        cpu.fence()
    return end if end < tiles else 0


def watch_board(board: int, work: int) -> int:
    """Help with every copy that is offered, until none has been for a while.

    A helper sits down before it looks for a seat, and a caller takes the seats away before it
    looks for helpers. So one of the two always sees the other.
    """
    polls = 0
    while polls < _IDLE_POLLS:
        if cpu.read_atomically(board + 8 * f.SEATS):
            seat = cpu.add_atomically(board + 8 * f.SEATED, 1) + 1
            if seat <= cpu.read_atomically(board + 8 * f.SEATS) and _take_shares(board, work, seat):
                polls = 0
            cpu.add_atomically(board + 8 * f.SEATED, -1)
        polls = _wait(board, polls)
    return 0


@_inline
def _point(nest: Any, number: int) -> tuple[int, int]:
    """The two offsets of a point of a loop nest."""
    first = second = 0
    for depth in range(nest[f.DEPTH]):
        loop = f.FIRST_NESTED + 3 * depth
        number, index = divmod(number, nest[loop])
        first += index * nest[loop + 1]
        second += index * nest[loop + 2]
    return first, second


@_inline
def _transfer_runs(function: int, descriptor: int, end: Any, offset: int, memory: int) -> int:
    """Read or write the runs of a step. Returns 1, or the result of a call that moved nothing."""
    nest, length = words(end[f.LOOP_NEST]), end[f.RUN_LENGTH]
    for run in range(nest[f.POINTS]):
        in_file, in_memory = _point(nest, run)
        in_file += offset + end[f.IN_FILE]
        in_memory += memory + end[f.IN_BUFFER]
        done = 0
        while done < length:
            wanted = min(length - done, _LARGEST_TRANSFER)
            count: int = cpu.transfer(
                function, descriptor, in_memory + done, wanted, in_file + done
            )
            if count <= 0:
                return count
            done += count
    return 1


def run_relay(program: int, arguments: int) -> int:
    """Take the steps of a program; see `relay.py`. Returns 0, or what went wrong."""
    call, table, steps = words(arguments), words(program)[f.TILING], words(words(program)[f.STEPS])
    reads, writes = words(program + 8 * f.READS), words(program + 8 * f.WRITES)
    buffer = call[f.BUFFER]
    for step in range(steps[f.POINTS]):
        source, target = _point(steps, step)
        source += call[f.SOURCE]
        target += call[f.TARGET]
        if reads[f.LOOP_NEST]:
            into = buffer if table else target
            result = _transfer_runs(call[f.READ], call[f.SOURCE_FILE], reads, source, into)
            if result <= 0:
                return f.READ_FAILED if result else f.SOURCE_ENDED
            source = buffer + reads[f.FIRST_ITEM]
        if table:
            into = buffer + writes[f.FIRST_ITEM] if writes[f.LOOP_NEST] else target
            _copy_tiles(table, call[f.WORK], source, into, 0, words(table)[f.TILES])
            cpu.fence()
            source = buffer
        if writes[f.LOOP_NEST] and (
            _transfer_runs(call[f.WRITE], call[f.TARGET_FILE], writes, target, source) <= 0
        ):
            return f.WRITE_FAILED
    return 0


ENTRIES = run_tiles, watch_board, run_relay
