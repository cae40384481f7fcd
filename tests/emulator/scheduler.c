// Runs a grid on one CPU thread. Blocks run one after another, and each thread of a block is a fiber with its own stack.
//
// A thread runs until it reaches a barrier, a warp operation or, now and then, an atomic. The order of blocks, warps and
// lanes is random, so that code which counts on an order gives wrong results.

#include <setjmp.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>

#include "scheduler.h"

enum { WARP_SIZE = 32, MOST_THREADS = 1024, STACK_BYTES = 1 << 16, PAGE_BYTES = 4096, GARBAGE = 0x71 };

typedef void Kernel(char** arguments);
typedef enum { RUNNABLE, AT_BARRIER, AT_EXCHANGE, DONE } State;

typedef struct {
    void* stack_pointer;
    State state;
    Dim3 index;
    u32 mask;
    u64 value;
    const Exchange* received;
} Thread;

Dim3 tid, ntid, ctaid, nctaid;
u32 laneid, warpid, dynamic_smem_size;
u64 traffic;

static Kernel* kernel;
static char** arguments;
static Thread threads[MOST_THREADS], *current;
static char stacks[MOST_THREADS][STACK_BYTES] __attribute__((aligned(64)));
static Exchange exchanges[MOST_THREADS];
static void* scheduler_stack_pointer;
static u32 barrier_votes;
static u64 blocks_started;
static sigjmp_buf on_fault;

static u32 random_below(u32 limit) {
    static u64 state = 1;
    state = state * 6364136223846793005ULL + 1442695040888963407ULL;
    return (state >> 32) * limit >> 32;
}

// Saves the six registers that a callee must keep, and goes on with another stack. `swapcontext` would make a system call.
void switch_stack(void** save_to, void* stack_pointer);
__asm__(
    ".text; .hidden switch_stack; .globl switch_stack; switch_stack:"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
    "mov %rsp, (%rdi); mov %rsi, %rsp;"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp;"
    "pop %rax; jmp *%rax");

// What kernels call.

static void suspend(State state) {
    current->state = state;
    switch_stack(&current->stack_pointer, scheduler_stack_pointer);
}

void fail(int fault) { siglongjmp(on_fault, fault); }

void maybe_yield(void) {
    if (random_below(4) == 0) suspend(RUNNABLE);
}

u32 barrier(pred vote) {
    current->value = vote;
    suspend(AT_BARRIER);
    return barrier_votes;
}

const Exchange* exchange(u32 mask, u64 value) {
    if (mask != CONVERGED && !(mask >> laneid & 1)) fail(LANE_OUTSIDE_MASK);
    current->mask = mask;
    current->value = value;
    suspend(AT_EXCHANGE);
    return current->received;
}

u32 lanes_with(const Exchange* from, u64 value) {
    u32 lanes = 0;
    for (int lane = 0; lane < WARP_SIZE; lane++) lanes |= (u32)(from->values[lane] == value) << lane;
    return lanes & from->lanes;
}

u64 shared_address(Shared* variable, u32 size) {
    size = (size + 15) & ~15;
    if (!variable->end || size > variable->room) {
        variable->room = (size + PAGE_BYTES - 1) & -PAGE_BYTES;
        // PTX keeps addresses of shared memory in 32-bit registers.
        char* start = mmap(0, variable->room + PAGE_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_32BIT, -1, 0);
        mprotect(start, variable->room, PROT_READ | PROT_WRITE);
        variable->end = start + variable->room;
    }
    if (variable->block != blocks_started) memset(variable->end - size, GARBAGE, size);
    variable->block = blocks_started;
    return (u64)(variable->end - size);
}

// Running a block.

static void select_thread(u32 number) {
    current = &threads[number];
    tid = current->index;
    laneid = number % WARP_SIZE;
    warpid = number / WARP_SIZE;
}

static void thread_main(void) {
    kernel(arguments);
    suspend(DONE);
}

// Releases each group of lanes that have all reached their exchange. A lane that has ended is not waited for.
static pred complete_exchanges(u32 first, u32 n_lanes) {
    Thread* warp = &threads[first];
    pred any = 0;
    for (u32 leader = 0; leader < n_lanes; leader++) {
        if (warp[leader].state != AT_EXCHANGE) continue;
        u32 mask = warp[leader].mask, arrived = 0, alive = 0;
        for (u32 lane = 0; lane < n_lanes; lane++) {
            alive |= (u32)(warp[lane].state != DONE) << lane;
            arrived |= (u32)(warp[lane].state == AT_EXCHANGE && warp[lane].mask == mask) << lane;
        }
        if (mask & alive & ~arrived) continue;
        Exchange* result = &exchanges[first + leader];
        result->lanes = arrived;
        for (u32 lane = 0; lane < n_lanes; lane++) {
            if (!(arrived >> lane & 1)) continue;
            result->values[lane] = warp[lane].value;
            warp[lane].received = result;
            warp[lane].state = RUNNABLE;
        }
        any = 1;
    }
    return any;
}

// Runs a warp for as long as its lanes wait only for each other, and says whether any ran.
static pred run_warp(u32 first, u32 n_lanes) {
    pred any = 0;
    do {
        for (u32 step = 0, lane = random_below(n_lanes); step < n_lanes; step++, lane = lane + 1 < n_lanes ? lane + 1 : 0) {
            if (threads[first + lane].state != RUNNABLE) continue;
            select_thread(first + lane);
            switch_stack(&scheduler_stack_pointer, current->stack_pointer);
            any = 1;
        }
    } while (complete_exchanges(first, n_lanes));
    return any;
}

static void run_block_as_fibers(u32 n_threads) {
    for (u32 number = 0; number < n_threads; number++) {
        // The tops are staggered, or all stacks would compete for the same cache lines.
        void** top = (void**)(stacks[number] + STACK_BYTES - number % 61 * 64);
        top[-2] = thread_main;  // Where `switch_stack` goes after it has popped six registers.
        threads[number].stack_pointer = top - 8;
        threads[number].state = RUNNABLE;
    }
    u32 n_warps = (n_threads + WARP_SIZE - 1) / WARP_SIZE;
    for (;;) {
        pred any = 0;
        for (u32 step = 0, start = random_below(n_warps); step < n_warps; step++) {
            u32 first = (start + step) % n_warps * WARP_SIZE;
            any |= run_warp(first, n_threads - first < WARP_SIZE ? n_threads - first : WARP_SIZE);
        }
        if (any) continue;
        u32 n_waiting = barrier_votes = 0;
        for (Thread* thread = threads; thread < threads + n_threads; thread++) {
            if (thread->state == AT_EXCHANGE) fail(DEADLOCK);
            if (thread->state == DONE) continue;
            thread->state = RUNNABLE;
            barrier_votes += thread->value;
            n_waiting++;
        }
        if (!n_waiting) return;
    }
}

static Dim3 unravel(u64 number, Dim3 shape) {
    return (Dim3){number % shape.x, number / shape.x % shape.y, number / shape.x / shape.y};
}

static void run_blocks(pred needs_fibers) {
    u32 n_threads = ntid.x * ntid.y * ntid.z, is_reversed = random_below(2);
    u64 n_blocks = (u64)nctaid.x * nctaid.y * nctaid.z;
    for (u32 number = 0; number < n_threads; number++) threads[number].index = unravel(number, ntid);
    for (u64 block = 0; block < n_blocks; block++) {
        ctaid = unravel(is_reversed ? n_blocks - 1 - block : block, nctaid);
        blocks_started++;
        if (needs_fibers) {
            run_block_as_fibers(n_threads);
            continue;
        }
        for (u32 number = 0; number < n_threads; number++) {
            select_thread(is_reversed ? n_threads - 1 - number : number);
            kernel(arguments);
        }
    }
}

// What Python calls.

static void on_segfault(int signal) { fail(BAD_ADDRESS); }

// Gives the fault that stopped the launch, or OK.
int run_grid(Kernel* function, pred needs_fibers, const Dim3* shapes, u32 dynamic_bytes, char** parameters) {
    kernel = function, arguments = parameters;
    nctaid = shapes[0], ntid = shapes[1], dynamic_smem_size = dynamic_bytes, traffic = 0;
    struct sigaction ours = {.sa_handler = on_segfault, .sa_flags = SA_NODEFER}, theirs;
    sigaction(SIGSEGV, &ours, &theirs);
    int fault = sigsetjmp(on_fault, 0);
    if (fault == OK) run_blocks(needs_fibers);
    sigaction(SIGSEGV, &theirs, 0);
    return fault;
}

// Takes the place of CuPy's `launchKernel`. Unlike a ctypes callback, it lets a Python exception reach the caller.
void* PyObject_CallFunction(void* callable, const char* format, ...);
void* launch_in_python;

void* launch_kernel(long function, u32 gx, u32 gy, u32 gz, u32 bx, u32 by, u32 bz, u32 dynamic_bytes, long stream,
                    long parameters) {
    return PyObject_CallFunction(launch_in_python, "l(III)(III)Il", function, gx, gy, gz, bx, by, bz, dynamic_bytes,
                                 parameters);
}
