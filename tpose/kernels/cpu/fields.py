"""The layout of the table of integers through which a tiling reaches the compiled driver.

A tile is a matrix. Its *columns* run along the source's memory and its *rows* along the
target's: column `a` of source row `b` becomes item `b` of target row `a`. Either side may be
made of several axes, so the start of each row is looked up in a table of offsets.
"""

MOVER = 0  # address of the function that transposes a strip, or 0 to copy rows as they are
SIZE = 1  # bytes in an item
STEP = 2  # source bytes from one column to the next
COLUMNS, ROWS = 3, 4  # items along each side of the whole matrix
TILE_COLUMNS, TILE_ROWS = 5, 6
STRIP = 7  # columns that are transposed, then written, at a time
PITCH = 8  # bytes from one row of the stage to the next
MODE = 9
STREAM = 10  # whether to write around the cache
FETCH = 11  # how to prefetch the next tile
COLUMN_AXES, ROW_AXES, LOOPS = 12, 13, 14  # how many of each
COLUMN_LOOP, ROW_LOOP = 15, 16  # the loops that step from tile to tile
# Rows that a tile takes beyond its own, so that each of its runs can end on a cache line. The
# next tile starts there, and no line is read just to have a part of it written.
OVERLAP = 17

# Values of MODE.
DIRECT = 0  # straight into the target
JOINED = 1  # through the stage; a strip is one run of the target, and may continue the last
SCATTERED = 2  # through the stage, row by row

# Values of FETCH.
NO_FETCH, FETCH_ROWS, FETCH_RUN = 0, 1, 2

# Lists, fastest axis first. An array has at most 64 axes; bytes and two tile loops add three.
MAX_LOOPS = 68
COLUMN_EXTENT = 20
COLUMN_TARGET = COLUMN_EXTENT + MAX_LOOPS
ROW_EXTENT = COLUMN_TARGET + MAX_LOOPS
ROW_SOURCE = ROW_EXTENT + MAX_LOOPS
LOOP_EXTENT = ROW_SOURCE + MAX_LOOPS
LOOP_SOURCE = LOOP_EXTENT + MAX_LOOPS
LOOP_TARGET = LOOP_SOURCE + MAX_LOOPS
LENGTH = LOOP_TARGET + MAX_LOOPS

# The working memory of one thread, in 8-byte words: counters, offset tables, then the stage.
MAX_SIDE = 4096
TABLE = MAX_SIDE + 64  # with room for the overlap
COUNTERS = 0
DIGITS = COUNTERS + MAX_LOOPS
COLUMN_TABLE = 256
ROW_TABLES = COLUMN_TABLE + MAX_SIDE  # this tile's and the next one's
STAGE = ROW_TABLES + 2 * TABLE
STAGE_BYTES = 1 << 19
WORK_BYTES = 8 * STAGE + STAGE_BYTES

LINE = 64  # bytes in a cache line
JOIN_BYTES = 4096  # joined strips wait in the stage until there is this much to write
