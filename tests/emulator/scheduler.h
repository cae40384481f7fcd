// What a translated kernel may use. scheduler.c defines it.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef unsigned __int128 u128;
typedef signed char s8;
typedef short s16;
typedef int s32;
typedef long long s64;
typedef __int128 s128;
typedef _Float16 f16;
typedef float f32;
typedef double f64;
typedef _Bool pred;

// PTX registers are untyped, so a float is kept as its bits.
#define AS_FLOAT(width, bits) ((union { u##width u; f##width f; }){.u = (bits)}).f
#define AS_BITS(width, value) ((union { u##width u; f##width f; }){.f = (value)}).u

typedef struct { u32 x, y, z; } Dim3;

// PTX's special registers, under their own names.
extern Dim3 tid, ntid, ctaid, nctaid;
extern u32 laneid, warpid, dynamic_smem_size;

// The bytes of global memory that the current launch has read and written.
extern u64 traffic;

enum { OK, BAD_ADDRESS, MISALIGNED, DEADLOCK, LANE_OUTSIDE_MASK, TRAP };
_Noreturn void fail(int fault);
#define ALIGNED(address, size) ((address) % (size) ? fail(MISALIGNED), (void*)0 : (void*)(address))

// A variable in shared memory. It is filled with garbage for each block, and ends at a guard page.
typedef struct { char* end; u32 room; u64 block; } Shared;
u64 shared_address(Shared* variable, u32 size);

// These three switch to another thread.
void maybe_yield(void);

// Waits for the block, and gives the number of its threads that passed `true`.
u32 barrier(pred vote);

// Waits for the lanes in `mask`, and gives what each of them passed.
typedef struct { u32 lanes; u64 values[32]; } Exchange;
const Exchange* exchange(u32 mask, u64 value);

// The mask for `exchange` that means the lanes which happen to be running together.
#define CONVERGED 0u

// The lanes that passed `value`.
u32 lanes_with(const Exchange* from, u64 value);
