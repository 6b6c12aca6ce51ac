// What the host library tells kernels about their mlx5 queues. The library's `nic/layout.rs` has the
// same structures, and a test holds the two together.
//
// A NIC knows memory by addresses of its own, which are numbers here. Pointers are a kernel's.
#pragma once

#include "../layout.hpp"

namespace ferrywire::device::mlx5 {

// Device. One queue pair: `Context::nic` points to one for each PE. Its rings are in host memory.
//
// Blocks of the send ring, doorbells and completion entries are all counted from 0, in 32 bits that
// wrap. Each doorbell asks for one completion, so entry n answers doorbell n.
struct alignas(128) Queue {
    char *blocks;
    u32 *block_record;  // Tells the NIC how many blocks are written
    u64 *doorbell;
    const char *entries;  // The last 64 bytes of the first completion entry
    u32 *entry_record;    // Tells the NIC how many entries are read
    u64 remote_heap;
    u32 remote_key;
    u32 number;
    u32 n_blocks;   // A power of two
    u32 n_entries;  // A power of two
    u32 entry_bytes;
    u32 room;  // The most blocks outstanding: neither ring then overflows. At least LEAST_ROOM.
    // The rest starts as zero, and belongs to kernels.
    u32 reserved;     // Blocks taken
    u32 reads_until;  // Doorbells up to the last that had a read
    u64 rung;         // Doorbells in the high half, and their blocks in the low
    u64 completed;    // The same, of those known to be complete
};

// A wave posts at once, with up to two blocks a lane, and one block may seem in use when it is not.
constexpr u32 LEAST_ROOM = 129;

// Staging is pinned and registered. It has rows, each of which one wave uses at a time, and then a
// word for the old values that nobody asked for.
constexpr u32 ROWS = 128;
constexpr u32 ROW_BYTES = 16384;

constexpr u32 MOST_BUFFERS = 256;

// Local memory that the NIC reaches
struct Window {
    char *base;
    u64 len;
    u64 address;
    u32 key;
    u32 unused;
};

// Pinned, so that the host can change it while kernels run.
struct Buffers {
    u64 count;                     // No entry from here on has ever been used.
    Window windows[MOST_BUFFERS];  // `len` is stored last (release), and is 0 in a free entry.
};

// Device. `State::nic` points to it.
struct Shared {
    Window heap;
    Window staging;
    Buffers *buffers;
    // The rest starts as zero, and belongs to kernels.
    u32 next_row;
    u32 row_in_use[ROWS];
};

}  // namespace ferrywire::device::mlx5
