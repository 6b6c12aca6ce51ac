// What the host library and a kernel share, and the rules by which they use it.
//
// This file includes nothing, so it compiles as HIP, as CUDA and freestanding. The library's
// `layout.rs` has the same structures, and a test holds the two together.
//
// Memory is of two kinds. "Device" memory is the GPU's own: kernels use atomics on it, and the host
// writes it only while it sets things up. "Pinned" memory is the host's, and both sides use it while
// a kernel runs. Kernels only load and store there, at system scope, because a GPU's atomics need
// not be atomic across PCIe. Every pointer is the address that a kernel uses.
#pragma once

namespace ferrywire::device {

using u8 = unsigned char;
using u32 = unsigned int;
using u64 = unsigned long long;

// The library refuses a program that was built with another version of this file.
constexpr u32 LAYOUT_VERSION = 1;

// ---- Routes ----

// How puts and gets reach one PE. A PE's route to itself is always Mapped.
enum class Route : u32 {
    Mapped,  // Loads and stores at `Peer::heap`
    Proxy,   // Commands in the context's ring
    Nic,     // Work requests in the context's mlx5 queue
};

// Who applies atomics and signals. A GPU's, a CPU's and a NIC's atomics are not atomic against each
// other, so a job has one answer, which holds for every PE: mapped ones too, and the caller itself.
//
// An atomic follows its context's earlier puts and gets to the same PE with no fence. The ring and
// the NIC's queue each keep that order, and posting to either is a release at system scope, which
// puts stores through a mapping first. Nothing else is ordered without a fence, which is a quiet.
enum class Atomics : u32 {
    Gpu,    // Every PE maps every heap: system-scope atomics at `Peer::heap`
    Proxy,  // Commands in the context's ring, which a CPU applies
    Nic,    // The target's NIC, through the context's mlx5 queue
};

struct Peer {
    char *heap;  // This PE's mapping of the peer's heap, or null
    Route route;
    u32 unused;
};

// ---- The command ring ----
//
// Commands are numbered by tickets, from 0. Ticket t uses `commands[t % slots]`, and STAGE_BYTES
// at `stages + t % slots * STAGE_BYTES`. To post:
//
// 1. Take tickets by adding to `Context::reserved`: at most MAX_TICKETS at once, by one lane for
//    its group.
// 2. Wait until the last of them is below `Progress::freed + slots` (acquire).
// 3. Fill each command, and store t + 1 in its `turn` (release, system scope).
//
// The proxy takes commands in order. Command t is complete, at its target too, once
// `Progress::completed` is above t (acquire). So a quiet reads `reserved`, and waits for `completed`
// to reach it.
//
// GetStaged and FetchAtomic have a reply. Their caller waits for completion, reads the reply, and
// stores t + 1 in `taken` (release). Until then the slot is not freed. Lanes of a wave may run in
// lock step, so none may wait for room while one has an unposted ticket from an earlier
// reservation, or a reply that it has not taken.
//
// The proxy cannot reach a stack, shared memory or other GPU memory without a driver call. So a
// local buffer outside the heap goes through the stages, in pieces, and a get into one blocks.
// The proxy joins pieces that have consecutive tickets.

constexpr u32 STAGE_BYTES = 256;
constexpr u32 MAX_TICKETS = 256;

enum class Op : u8 {
    Put,          // `len` bytes from this PE's heap at `local`, which is in use until completion
    Get,          // `len` bytes into this PE's heap at `local`
    PutValue,     // The first `len` bytes of `value`: at most 8
    PutStaged,    // `len` bytes from the slot's stage
    GetStaged,    // `len` bytes into the slot's stage
    Atomic,       // On an aligned word of `len` bytes: 4 or 8
    FetchAtomic,  // The same, and the old value replaces `value`
};

enum class AtomicOp : u8 { Load, Swap, CompareSwap, Add, And, Or, Xor };

// Pinned. Fields that an operation does not use may hold anything.
struct alignas(64) Command {
    u64 turn;
    Op op;
    AtomicOp atomic;
    u8 unused[2];
    u32 pe;
    u64 remote;  // From the start of the heap of `pe`
    u64 len;
    u64 local;  // From the start of this PE's heap
    u64 value;  // A 4-byte operand is in the low half.
    u64 compare;
    u64 taken;
};

// Pinned. Only the proxy writes it.
struct alignas(64) Progress {
    u64 completed;
    u64 freed;
};

// ---- Contexts and teams ----

struct State;

// Device. The ring's pointers are null unless `State::atomics` is Proxy.
struct alignas(128) Context {
    State *state;
    Command *commands;
    char *stages;
    Progress *progress;
    u64 slots;  // A power of two, and at least 2 * MAX_TICKETS
    void *nic;  // The mlx5 route's queues for this context, or null
    // The rest starts as zero, and belongs to kernels.
    u64 reserved;
    u64 freed_seen;  // A recent `Progress::freed`, which spares a read across PCIe
};

// A team's flags are TEAM_WORDS words, then MEMBER_WORDS for each PE of the job.
constexpr u32 TEAM_WORDS = 64;
constexpr u32 MEMBER_WORDS = 8;
constexpr u32 TEAM_SCRATCH_BYTES = 32768;

// The handle that stands for `State::world`. It is a constant, so programs can copy it at any time.
constexpr u64 WORLD_HANDLE = 1;

// Device. Member i is PE `start + i * stride`. Any other `rocshmem_team_t` points to one.
struct alignas(128) Team {
    int start;
    int stride;
    int size;
    int my_pe;
    // Both are in the heap, at the same offset on every member. The flags are zero on all members
    // before any of them has the team. Host collectives use neither.
    u64 *flags;
    char *scratch;
    u64 calls[8];  // Starts as zero, and belongs to kernels: for counting collectives
};

// A `rocshmem_ctx_t`. Both are null in the invalid one.
struct Handle {
    Context *context;
    Team *team;
};

// ---- Failure ----
//
// Every so many polls, a wait reads `Status::stop` and `Status::now_ms`. It ends if `stop` is set,
// and from then on calls may return without doing anything.
//
// A thread that finds a fault, or has waited for `State::timeout_ms`, swaps 1 into
// `State::reporting`. If that was 0, it fills `Status::report`, `cause` last (release, system scope).
// Either way it then waits for `stop`. The host ends the job, or tells the program's handler and
// sets `stop`. So no kernel runs on with wrong data before the program knows.

enum class Cause : u32 {
    None,
    Timeout,       // `pe` is the one awaited, or -1. `detail[0]` is the awaited word's address, or 0.
    NoSuchPe,      // `pe` is as the caller gave it.
    NotSymmetric,  // `detail` is the address and the length.
    Misaligned,    // `detail` is the address and the width.
    Counts,        // alltoallv: `pe` sends `detail[0]` bytes, and this PE expects `detail[1]`.
    Nic,           // An error completion: `detail` is the syndrome and the vendor's syndrome.
    BadHandle,     // An invalid context or team
    BadArgument,   // `detail[0]` is a comparison, signal operation, root or count that cannot be.
};

struct Report {
    Cause cause;
    int pe;  // In the job's numbering
    u64 detail[2];
};

// Pinned
struct alignas(64) Status {
    u64 stop;
    u64 now_ms;  // The host's clock, which ticks at least every 50 ms
    Report report;
};

// ---- The root ----

// Device
struct State {
    int my_pe;
    int n_pes;
    char *heap;
    u64 heap_bytes;
    Peer *peers;  // One for each PE
    Atomics atomics;
    u32 n_contexts;
    Context *contexts;  // The default context, then the pool
    Team *world;
    Team *all;  // The world again, with flags of its own, for barrier_all and sync_all
    Status *status;
    u64 timeout_ms;  // 0 for none
    void *nic;       // What the mlx5 route's contexts share, or null
    // These start as zero, and belong to kernels.
    u32 reporting;
    u32 contexts_drawn;  // Workgroups take the pool's contexts in turn, and may share one.
};

// The values of a module's device variables. All device code finds the state through them.
struct Symbols {
    Handle default_context;  // ROCSHMEM_CTX_DEFAULT: the first context, and the world
    Handle *context_array;   // rocshmem_ctx_array: each context of the pool, with the world
};

}  // namespace ferrywire::device
