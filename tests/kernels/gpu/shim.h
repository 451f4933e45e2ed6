// Runs CUDA kernels on the host: blocks one after another, threads as fibers. It checks each
// address that a kernel uses, and counts the sectors and bank passes of each warp's requests.
//
// A warp runs as far as it can before the next one starts, so a missing barrier gives wrong bytes.

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <set>
#include <vector>

#define __device__
#define __global__
#define __forceinline__ inline
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(...)
#define OBSERVE_GLOBAL shim::observe_global
#define OBSERVE_SHARED shim::observe_shared

using std::max;
using std::min;

struct alignas(16) uint4 { unsigned x, y, z, w; };
static struct { unsigned x; } threadIdx, blockIdx, gridDim;

namespace shim {

struct Traffic { int64_t requests, bytes, sectors; };

// host.py has the same layout.
struct Run {
    int64_t first_block, blocks, threads, counting;
    uint64_t bounds[2][2];  // what may be read, and written
    int64_t outside, misaligned, diverged;
    Traffic traffic[2];  // loads, stores
    int64_t shared_accesses, shared_passes;
};

enum Kind { LOAD, STORE, SHARED };
enum Wait { SHUFFLE, BARRIER, DONE };
struct Access { uint64_t address; unsigned bytes; Kind kind; };  // no bytes: predicated off

struct Fiber {
    jmp_buf context;
    Wait wait;
    unsigned shuffles, offered[2];
    std::vector<Access> log;
};

constexpr int MOST_THREADS = 512, STACK = 32 << 10;
static Fiber fibers[MOST_THREADS];
static jmp_buf scheduler;
static Run* run;
static void (*body)();

static void pause(Wait wait) {
    fibers[threadIdx.x].wait = wait;
    if (!_setjmp(fibers[threadIdx.x].context)) _longjmp(scheduler, 1);
}

static void resume(unsigned thread) {
    threadIdx.x = thread;
    if (!_setjmp(scheduler)) _longjmp(fibers[thread].context, 1);
}

static void serve() {
    for (;;) pause(DONE), body();
}

// ucontext only makes the stacks: switching with it would cost a system call each time.
static void create(unsigned thread) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {};
    context.uc_stack.ss_sp = malloc(STACK), context.uc_stack.ss_size = STACK;
    makecontext(&context, serve, 0);
    threadIdx.x = thread;
    if (!_setjmp(scheduler)) setcontext(&context);
}

static __attribute__((noinline)) bool observe_global(const char* at, unsigned bytes, bool writes,
                                                     bool wanted) {
    const uint64_t address = uint64_t(at);
    if (run->counting) fibers[threadIdx.x].log.push_back({address, bytes * wanted, Kind(writes)});
    if (!wanted) return false;
    const uint64_t* bounds = run->bounds[writes];
    const bool outside = address < bounds[0] || address + bytes > bounds[1];
    const bool misaligned = address & (bytes - 1);
    run->outside += outside, run->misaligned += misaligned;
    return !outside && !misaligned;
}

static __attribute__((noinline)) unsigned observe_shared(unsigned offset, unsigned bytes,
                                                         unsigned size) {
    if (run->counting) fibers[threadIdx.x].log.push_back({offset, bytes, SHARED});
    const bool outside = offset > size - bytes, misaligned = offset & (bytes - 1);
    run->outside += outside, run->misaligned += misaligned;
    return outside || misaligned ? 0 : offset;
}

static void count_global(const Fiber* lanes, size_t n) {
    std::set<uint64_t> sectors;
    Traffic& traffic = run->traffic[lanes[0].log[n].kind];
    for (int lane = 0; lane < 32; ++lane) {
        const Access& access = lanes[lane].log[n];
        if (access.bytes) sectors.insert(access.address / 32), traffic.bytes += access.bytes;
    }
    traffic.requests += !sectors.empty(), traffic.sectors += sectors.size();
}

// Shared memory serves a warp 128 bytes at a time: 32 lanes of up to 4 bytes, 16 of 8, or 8 of 16.
// Each such access takes as many passes as the most distinct words that it wants of one bank.
static void count_shared(const Fiber* lanes, size_t n) {
    const unsigned bytes = max(4u, lanes[0].log[n].bytes), width = 128 / bytes;
    for (unsigned first = 0; first < 32; first += width) {
        std::set<uint64_t> words;
        for (unsigned lane = first; lane < first + width; ++lane)
            for (unsigned k = 0; k < bytes / 4; ++k)
                words.insert(lanes[lane].log[n].address / 4 + k);
        int banks[32] = {};
        for (uint64_t word : words) ++banks[word % 32];
        run->shared_accesses += 1, run->shared_passes += *std::max_element(banks, banks + 32);
    }
}

static void count_warp(Fiber* lanes) {
    const size_t length = lanes[0].log.size();
    if (std::any_of(lanes, lanes + 32, [&](Fiber& lane) { return lane.log.size() != length; }))
        ++run->diverged;
    else
        for (size_t n = 0; n < length; ++n)
            (lanes[0].log[n].kind == SHARED ? count_shared : count_global)(lanes, n);
    for (int lane = 0; lane < 32; ++lane) lanes[lane].log.clear();
}

static bool alike(unsigned first, unsigned count) {
    for (unsigned thread = first; thread < first + count; ++thread)
        if (fibers[thread].wait != fibers[first].wait) return ++run->diverged, false;
    return true;
}

static bool run_block() {
    do {
        for (unsigned warp = 0; warp < run->threads; warp += 32) {
            do {
                for (unsigned lane = 0; lane < 32; ++lane) resume(warp + lane);
                if (!alike(warp, 32)) return false;
            } while (fibers[warp].wait == SHUFFLE);
            if (run->counting) count_warp(fibers + warp);
        }
        if (!alike(0, run->threads)) return false;
    } while (fibers[0].wait != DONE);
    return true;
}

static void run_grid(Run* wanted, void (*kernel)()) {
    static bool ready = false;
    for (unsigned thread = 0; !ready && thread < MOST_THREADS; ++thread) create(thread);
    ready = true, run = wanted, body = kernel, gridDim.x = run->blocks;
    for (blockIdx.x = run->first_block; ready && blockIdx.x < gridDim.x; ++blockIdx.x)
        ready = run_block();
}

}  // namespace shim

static void __syncthreads() { shim::pause(shim::BARRIER); }

static unsigned __shfl_up_sync(unsigned, unsigned value, unsigned delta) {
    // Two places, since the lane before may offer its next value before this one has read.
    const unsigned thread = threadIdx.x, turn = shim::fibers[thread].shuffles++ % 2;
    shim::fibers[thread].offered[turn] = value;
    shim::pause(shim::SHUFFLE);
    return thread % 32 < delta ? value : shim::fibers[thread - delta].offered[turn];
}

static unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }

static unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
    return (uint64_t(high) << 32 | low) >> (shift & 31);
}

static unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
    return (uint64_t(high) << 32 | low) << (shift & 31) >> 32;
}

static unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    unsigned result = 0;
    for (int n = 0; n < 4; ++n)
        result |= ((uint64_t(high) << 32 | low) >> 8 * (selector >> 4 * n & 7) & 0xff) << 8 * n;
    return result;
}

// Follows the kernels' source, which defines Nest.
#define SHIM_ENTRY                                                                            \
    typedef void (*Kernel)(const char*, char*, const void*, Nest);                            \
    extern "C" int nest_bytes() { return sizeof(Nest); }                                      \
    extern "C" void launch(shim::Run* run, Kernel kernel, const char* source, char* target,   \
                           const void* table, const Nest* nest) {                             \
        static struct { Kernel kernel; const char* source; char* target; const void* table;   \
                        const Nest* nest; } call;                                             \
        call = {kernel, source, target, table, nest};                                         \
        shim::run_grid(run, [] {                                                              \
            call.kernel(call.source, call.target, call.table, *call.nest);                    \
        });                                                                                   \
    }
