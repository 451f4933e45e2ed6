"""The layout of the tables of 64-bit integers through which a tiling reaches the compiled code.

A *tile* is a small box of the array, which is prefetched as a whole and copied in one or more
*strips*. A mover takes a strip from the source to a *staging buffer*, where it lies in the target's
order, and the driver writes it from there in long runs. The other two values of `ROUTE` skip one of
these steps. All tiles have one shape, except that the last along an axis may be smaller. Each shape
of tile or strip has a record, which points to lists of byte offsets from its first item. A *band*
is a row of microtiles that share their source rows.

A cache line that is written in part has to be read first. So tiles may *overlap* along the target's
runs. Say that a run starts at address 20, and that tiles are 512 bytes apart. Each then takes 576
bytes to the buffer: the first writes addresses 20 to 576, the second 576 to 1088, and so on, in
whole lines, until the last ends where the run does. If all runs are known to start at the same
place in a line, each tile but the first moves only the 512 bytes that it will write.
"""

# The head of the table.
TILES = 0
LOOPS = 1
ROUTE = 2
STREAM = 3  # whether to use non-temporal stores
OVERLAP_LOOP = 4  # the loop along which tiles overlap, or -1
TILE_BYTES = 5
SHAPES = 6  # address of the records
SOURCE_ORIGIN, TARGET_ORIGIN = 7, 8  # offsets of the first tile, where axes were turned round
FIRST_LOOP = 9

# Values of ROUTE.
DIRECT = 0  # the mover writes to the target
STAGED = 1
UNMOVED = 2  # runs come straight from the source
CALLS = 3  # each tile is a piece of a cast, and its call stands in place of a loop

# Each such call.
FUNCTION, ARGUMENT, FROM_OFFSET, INTO_OFFSET, RETURNED = 0, 1, 2, 3, 4

# Each loop from tile to tile, fastest first.
EXTENT, SOURCE_STEP, TARGET_STEP = 0, 1, 2
LAST_SHAPE = 3  # what its last step adds to the number of the tile's record
FIRST_SHAPE = 4  # and what its first step adds
LOOP_LENGTH = 5

# The record of a tile. A list takes two fields: its address, then how many entries it has.
LINES = 0  # the source's cache lines, to prefetch
STRIPS = 2  # for each strip: the address of its record, and its source and target offsets
SHAPE_LENGTH = 4

# The record of a strip.
MOVER = 0  # address of the function
SIZE = 1  # bytes in an item
ROWS = 2  # for each band: its target offset, then the source offset of each row
COLUMNS = 4  # for each microtile of a band: its source offset, then each column's target offset
RUNS = 6  # for each run: where it is taken from, and where it goes
RUN_BYTES = 8  # with the overlap, if there is one
MOVE_STEPS = 9  # how often the mover prefetches
MOVE_FETCHES = 10  # how many lines at most, each time
STRIP_LENGTH = 11

# The board, on which one copy at a time is offered to the helpers. A process has one.
YIELD = 0  # address of sched_yield
CALLERS = 1  # threads that want the board; the first has it
SEATS = 2  # helpers that may join the copy; 0 while there is none
SEATED = 3  # helpers that may be touching its arrays
TABLE, FROM, INTO, THREADS = 4, 5, 6, 7  # the copy's table, source, target and most threads
FIRST_RANGE, MOST_RANGES = 16, 32

# Each range of tiles on the board. It has cache lines of its own.
NEXT_TILE, END_TILE = 0, 1
RANGE_LENGTH = 16
BOARD_LENGTH = FIRST_RANGE + MOST_RANGES * RANGE_LENGTH

# The working memory of one thread: the loops' counters, the board's address, the staging buffer.
BOARD = 127
STAGE = 1024
STAGE_BYTES = 2 << 20
WORK_BYTES = STAGE + STAGE_BYTES

# A program of the relay: steps of one shape, each of which reads, permutes and writes.
STEPS = 0  # address of a loop nest, whose two offsets are the source's and the target's
TILING = 1  # address of the table that permutes a step, or 0 if its runs need no buffer
READS, WRITES = 2, 7  # where the fields of each end begin
PROGRAM_LENGTH = 12

# The fields of one end of a program.
LOOP_NEST = 0  # address of a nest over the runs, in the file and in memory; 0 if there is no file
RUN_LENGTH = 1
IN_FILE = 2  # offset of the first run from the step's first item
IN_BUFFER = 3  # offset of the first run in the buffer
FIRST_ITEM = 4  # offset of the step's first item in the buffer

# A loop nest. Each of its loops has an extent and two steps; the fastest comes first.
POINTS, DEPTH, FIRST_NESTED = 0, 1, 2

# One call of the relay.
SOURCE, TARGET = 0, 1  # of the first step: an offset in a file, or an address
SOURCE_FILE, TARGET_FILE = 2, 3  # descriptors
READ, WRITE = 4, 5  # addresses of pread and pwrite
BUFFER, WORK = 6, 7
CALL_LENGTH = 8

# What the relay returns, other than 0. After a failure, errno has the reason.
SOURCE_ENDED, READ_FAILED, WRITE_FAILED = 1, 2, 3

DATA = object.__basicsize__  # NumPy's ABI puts the address of an array's items at id(array) + DATA
LINE = 64  # bytes in a cache line
FRACTION = 16  # bits after the point in a rate of prefetching
SPARE_LINES = 64  # entries past the end of LINES that a mover may read
