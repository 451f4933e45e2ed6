// The CUDA kernels: three templates, named rows, tile and packed. __init__.py defines the terms.
// variants.py appends a KERNEL line that instantiates one template, and geometry.py fills in the
// Nest that says which addresses the kernel visits.
//
// Global memory is touched only through `load` and `store`, and shared memory only through `put`
// and `take`. Every lane of a warp makes each such call, with `wanted` false if it has nothing to
// move. So one call is one request to the memory system, which the tests check and count.

#ifndef OBSERVE_GLOBAL  // the tests' host build defines these, to check and count addresses
#define OBSERVE_GLOBAL(address, bytes, writes, wanted) (wanted)
#define OBSERVE_SHARED(offset, bytes, size) (offset)
#endif

#define INLINE __device__ __forceinline__

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

template <int BYTES> struct Sized;
template <> struct Sized<1> { typedef u8 Type; };
template <> struct Sized<2> { typedef u16 Type; };
template <> struct Sized<4> { typedef u32 Type; };
template <> struct Sized<8> { typedef u64 Type; };
template <> struct Sized<16> { typedef uint4 Type; };

// A loop visits 0, step, 2 * step, ... but never passes `last`. So the last tile along an axis
// overlaps the one before, every tile is whole, and the overlap is written twice with equal bytes.
struct Loop {
    i64 source, target;  // strides in bytes
    u32 count, magic, shift, step, last, unused;
};

// nest.py has the same layout.
struct Nest {
    i64 source_pitch, target_pitch;  // between the rows of a tile
    u32 count, depth, row_bytes, unused;
    Loop loops[32];  // fastest first
};

template <class T> INLINE T load(const char* at, bool wanted) {
    T value = {};
    if (OBSERVE_GLOBAL(at, sizeof(T), false, wanted)) value = *reinterpret_cast<const T*>(at);
    return value;
}

template <class T> INLINE void store(char* at, T value, bool wanted) {
    if (OBSERVE_GLOBAL(at, sizeof(T), true, wanted)) *reinterpret_cast<T*>(at) = value;
}

template <class T, int SIZE> INLINE void put(char (&shared)[SIZE], u32 offset, T value) {
    *reinterpret_cast<T*>(shared + OBSERVE_SHARED(offset, sizeof(T), SIZE)) = value;
}

template <class T, int SIZE> INLINE T take(char (&shared)[SIZE], u32 offset) {
    return *reinterpret_cast<T*>(shared + OBSERVE_SHARED(offset, sizeof(T), SIZE));
}

// index / loop.count, by a multiplication that is exact for any index below 2^31.
INLINE u32 divide(u32 index, const Loop& loop) {
    return (__umulhi(index, loop.magic) + index) >> loop.shift;
}

// Turns N flat indices into offsets in the source and the target. It overwrites `index`.
template <int N>
INLINE void locate(const Nest& nest, u32 (&index)[N], i64 (&from)[N], i64 (&to)[N]) {
#pragma unroll
    for (int n = 0; n < N; ++n) from[n] = to[n] = 0;
#pragma unroll 1
    for (u32 level = 0; level < nest.depth; ++level) {
        const Loop loop = nest.loops[level];
#pragma unroll
        for (int n = 0; n < N; ++n) {
            const u32 rest = divide(index[n], loop);
            const u32 position = min((index[n] - rest * loop.count) * loop.step, loop.last);
            from[n] += position * loop.source;
            to[n] += position * loop.target;
            index[n] = rest;
        }
    }
}

struct Origin { i64 from, to; };

INLINE Origin origin_of(const Nest& nest, u32 tile) {
    u32 index[1] = {tile};
    i64 from[1], to[1];
    locate(nest, index, from, to);
    return {from[0], to[0]};
}

// How many bytes an address lies past the start of its aligned word.
INLINE int skew_of(const char* at) { return int(reinterpret_cast<u64>(at) & 3); }

// Loads up to four bytes from any address. Only aligned words that hold a wanted byte are read.
INLINE u32 load_shifted(const char* at, int bytes) {
    const int skew = skew_of(at);
    const u32 low = load<u32>(at - skew, bytes > 0);
    const u32 high = load<u32>(at - skew + 4, skew + bytes > 4);
    return __funnelshift_r(low, high, 8 * skew);
}

// Stores bytes `begin` to `end` of an aligned word, whose other bytes may be another thread's.
INLINE void store_part(char* aligned, u32 word, int begin, int end) {
    const bool whole = begin == 0 && end == 4;
    store<u32>(aligned, word, whole);
#pragma unroll
    for (int n = 0; n < 4; ++n)
        store<u8>(aligned + n, u8(word >> 8 * n), !whole && begin <= n && n < end);
}

// Stores a word at any address. Neighbouring lanes must hold neighbouring words of a run. Each lane
// completes an aligned word with bytes of the lane before, so only the ends go byte by byte.
// `left` counts the run's bytes from `at` on, and `first` says that the run starts here.
INLINE void store_shifted(char* at, u32 word, int left, bool first) {
    const int lane = threadIdx.x % 32, skew = skew_of(at);
    const int end = left ? skew + min(left, 4) : 0;
    const u32 joined = __funnelshift_l(__shfl_up_sync(0xffffffffu, word, 1), word, 8 * skew);
    store_part(at - skew, joined, first || lane == 0 ? skew : 0, min(end, 4));
    const u32 spill = __funnelshift_l(word, 0u, 8 * skew);
    const bool last = left <= 4 || lane == 31;
#pragma unroll
    for (int n = 0; n < 3; ++n)
        store<u8>(at - skew + 4 + n, u8(spill >> 8 * n), last && 4 + n < end);
}

// Row copy: the nest's first loop runs along a row, one word a thread.
template <int UNIT, bool SHIFTED, int THREADS, int STEPS>
INLINE void rows(const char* source, char* target, const void*, const Nest& nest) {
    typedef typename Sized<UNIT>::Type Word;
    const u32 start = blockIdx.x * (THREADS * STEPS) + threadIdx.x;
    u32 index[STEPS];
    i64 from[STEPS], to[STEPS];
    Word words[STEPS];
#pragma unroll
    for (int step = 0; step < STEPS; ++step) index[step] = start + step * THREADS;
    locate(nest, index, from, to);

    if constexpr (SHIFTED) {
        // The first loop has no strides here: a thread takes an aligned word of the target's row.
        int begin[STEPS], end[STEPS];
#pragma unroll
        for (int step = 0; step < STEPS; ++step) {
            const u32 point = start + step * THREADS;
            const u32 slot = point - divide(point, nest.loops[0]) * nest.loops[0].count;
            const int offset = int(4 * slot) - skew_of(target + to[step]);
            begin[step] = max(-offset, 0);
            end[step] = point < nest.count ? min(int(nest.row_bytes) - offset, 4) : 0;
            to[step] += offset;
            words[step] = load_shifted(source + from[step] + offset + begin[step],
                                       end[step] - begin[step]);
        }
#pragma unroll
        for (int step = 0; step < STEPS; ++step)
            store_part(target + to[step], words[step] << 8 * begin[step], begin[step], end[step]);
    } else {
#pragma unroll
        for (int step = 0; step < STEPS; ++step)
            words[step] = load<Word>(source + from[step], start + step * THREADS < nest.count);
#pragma unroll
        for (int step = 0; step < STEPS; ++step)
            store<Word>(target + to[step], words[step], start + step * THREADS < nest.count);
    }
}

// Transposes a square of items held in registers, one row a word.
template <class Word> INLINE void flip(Word (&)[1]) {}

INLINE void flip(u32 (&w)[2]) {
    const u32 low = __byte_perm(w[0], w[1], 0x5410);
    w[1] = __byte_perm(w[0], w[1], 0x7632);
    w[0] = low;
}

INLINE void flip(u32 (&w)[4]) {
    u32 left[2] = {__byte_perm(w[0], w[1], 0x5140), __byte_perm(w[2], w[3], 0x5140)};
    u32 right[2] = {__byte_perm(w[0], w[1], 0x7362), __byte_perm(w[2], w[3], 0x7362)};
    flip(left);
    flip(right);
    w[0] = left[0], w[1] = left[1], w[2] = right[0], w[3] = right[1];
}

// Batched 2-D transpose: a block moves one square tile, SIDE words wide.
template <int UNIT, bool SHIFTED, int THREADS, int SIDE>
INLINE void tile(const char* source, char* target, const void*, const Nest& nest) {
    constexpr int WORD = UNIT < 4 ? 4 : UNIT, PARTS = WORD / UNIT;
    constexpr int ROWS = THREADS / SIDE, STEPS = SIDE / ROWS;
    constexpr int PITCH = SIDE + 1;  // odd, so that a column lies in distinct banks
    typedef typename Sized<WORD>::Type Word;
    __shared__ __align__(16) char shared[PARTS * SIDE * PITCH * WORD];

    const Origin origin = origin_of(nest, blockIdx.x);
    const int column = threadIdx.x % SIDE, row = threadIdx.x / SIDE;
    source += origin.from + row * PARTS * nest.source_pitch + column * WORD;
    target += origin.to + row * PARTS * nest.target_pitch + column * WORD;

    Word words[STEPS][PARTS];
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
#pragma unroll
        for (int part = 0; part < PARTS; ++part) {
            const char* at = source + (step * ROWS * PARTS + part) * nest.source_pitch;
            if constexpr (SHIFTED) words[step][part] = load_shifted(at, 4);
            else words[step][part] = load<Word>(at, true);
        }
    }
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
        flip(words[step]);
#pragma unroll
        for (int part = 0; part < PARTS; ++part) {
            const int cell = (part * SIDE + column) * PITCH + step * ROWS + row;
            put<Word>(shared, cell * WORD, words[step][part]);
        }
    }
    __syncthreads();  // the tile is whole
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
#pragma unroll
        for (int part = 0; part < PARTS; ++part) {
            const int cell = (part * SIDE + step * ROWS + row) * PITCH + column;
            const Word word = take<Word>(shared, cell * WORD);
            char* at = target + (step * ROWS * PARTS + part) * nest.target_pitch;
            if constexpr (SHIFTED) store_shifted(at, word, (SIDE - column) * 4, column == 0);
            else store<Word>(at, word, true);
        }
    }
}

// Where each word of an N-D tile comes from and goes to. table.py has the same layout.
template <class Offset, int THREADS, int STEPS, int PARTS> struct Table {
    // One byte a step. Bits 0-2 are the bytes to load; 3-5 and 6 are store_shifted's `left` and
    // `first`.
    u8 edges[THREADS][8];
    Offset source[STEPS][THREADS], target[STEPS][THREADS];
    // Offsets in shared memory: the low half says where to put a unit, the high where to take one.
    u32 cells[PARTS][STEPS][THREADS];
};

// Narrow and general N-D: a tile is a box over any axes, read in the source's order and written
// in the target's. A block keeps its share of the table in registers and moves many tiles.
template <int UNIT, bool SHIFTED, int THREADS, int STEPS, class Offset>
INLINE void packed(const char* source, char* target, const void* memory, const Nest& nest) {
    constexpr int WORD = UNIT < 4 ? 4 : UNIT, PARTS = WORD / UNIT;
    typedef typename Sized<WORD>::Type Word;
    typedef typename Sized<UNIT>::Type Unit;
    __shared__ __align__(16) char shared[THREADS * STEPS * WORD];

    const auto& table = *static_cast<const Table<Offset, THREADS, STEPS, PARTS>*>(memory);
    const u64 edges = static_cast<const u64*>(memory)[threadIdx.x];
    Offset from[STEPS], to[STEPS];
    u32 cells[STEPS][PARTS];
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
        from[step] = table.source[step][threadIdx.x];
        to[step] = table.target[step][threadIdx.x];
#pragma unroll
        for (int part = 0; part < PARTS; ++part)
            cells[step][part] = table.cells[part][step][threadIdx.x];
    }

    // Each turn loads one tile while it stores the one before, so loads are always in flight.
    Word words[STEPS];
    i64 behind = 0;  // the target's offset for the tile that is in shared memory
    for (u32 index = blockIdx.x;; index += gridDim.x) {
        const bool more = index < nest.count;
        const Origin origin = origin_of(nest, index);
#pragma unroll
        for (int step = 0; step < STEPS; ++step) {
            const char* at = source + origin.from + from[step];
            const int bytes = more ? int(edges >> 8 * step) & 7 : 0;
            if constexpr (SHIFTED) words[step] = load_shifted(at, bytes);
            else words[step] = load<Word>(at, bytes > 0);
        }
        if (index != blockIdx.x) {
#pragma unroll
            for (int step = 0; step < STEPS; ++step) {
                Word word = take<Unit>(shared, cells[step][0] >> 16);
                if constexpr (PARTS > 1) {
#pragma unroll
                    for (int part = 1; part < PARTS; ++part)
                        word |= u32(take<Unit>(shared, cells[step][part] >> 16)) << 8 * UNIT * part;
                }
                char* at = target + behind + to[step];
                const int edge = int(edges >> 8 * step), left = edge >> 3 & 7;
                if constexpr (SHIFTED) store_shifted(at, word, left, edge & 64);
                else store<Word>(at, word, left > 0);
            }
        }
        if (!more) return;
        __syncthreads();  // the tile before has been taken
#pragma unroll
        for (int step = 0; step < STEPS; ++step) {
            if constexpr (PARTS > 1) {
#pragma unroll
                for (int part = 0; part < PARTS; ++part)
                    put<Unit>(shared, cells[step][part] & 0xffff, words[step] >> 8 * UNIT * part);
            } else {
                put<Unit>(shared, cells[step][0] & 0xffff, words[step]);
            }
        }
        behind = origin.to;
        __syncthreads();  // this tile is whole
    }
}

#define KERNEL(name, threads, resident, ...)                                           \
    extern "C" __global__ void __launch_bounds__(threads, resident)                    \
    name(const char* __restrict__ source, char* __restrict__ target,                   \
         const void* __restrict__ table, const Nest nest) {                            \
        __VA_ARGS__(source, target, table, nest);                                      \
    }
