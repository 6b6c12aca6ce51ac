// Work requests, as the NIC reads them. Every field is big-endian.
#pragma once

#include "../device/platform.hpp"
#include "format.hpp"
#include "layout.hpp"

namespace ferrywire::device::mlx5 {

// nvcc has no built-in for these in device code. Both compilers know the pattern.
FERRYWIRE_DEVICE u32 swap_bytes(u32 word) {
    return word << 24 | (word & 0xff00) << 8 | (word >> 8 & 0xff00) | word >> 24;
}

FERRYWIRE_DEVICE u64 swap_bytes(u64 word) { return u64(swap_bytes(u32(word))) << 32 | swap_bytes(u32(word >> 32)); }

FERRYWIRE_DEVICE u64 halves(u64 high, u64 low) { return high << 32 | u32(low); }

struct alignas(UNIT) Unit {
    u64 first;
    u64 second;
};

FERRYWIRE_DEVICE Unit big_endian(u64 first, u64 second) { return {swap_bytes(first), swap_bytes(second)}; }

// Local memory, as the NIC knows it
struct Local {
    u64 address;
    u32 key;
};

// `bytes` is not 0, which would mean 2 GiB.
FERRYWIRE_DEVICE Unit segment(Local local, u32 bytes) { return big_endian(halves(bytes, local.key), local.address); }

// Every request starts with a control unit and a remote address.
constexpr u32 HEAD_UNITS = 2;
constexpr u32 UNITS_PER_BLOCK = BLOCK / UNIT;
// What fits in one block, after a length
constexpr u32 MOST_INLINE_BYTES = BLOCK - HEAD_UNITS * UNIT - 4;

// A request, before it has a place in a queue. It takes one block or two.
struct Request {
    u32 opcode;
    u64 offset;  // From the start of the target's heap
    u32 payload_units;
    Unit payload[3];
    u32 modifier = 0;
    u32 flags = 0;
};

FERRYWIRE_DEVICE Request transfer(u32 opcode, u64 offset, Local local, u32 bytes) {
    return {opcode, offset, 1, {segment(local, bytes)}};
}

// It carries its bytes, so they need no key.
FERRYWIRE_DEVICE Request inline_write(u64 offset, const void *source, u32 bytes) {
    Request request{WRITE, offset, (4 + bytes + UNIT - 1) / UNIT, {{swap_bytes(bytes | IS_INLINE), 0}}};
    __builtin_memcpy(reinterpret_cast<char *>(request.payload) + 4, source, bytes);
    return request;
}

// No carry leaves a bit of `boundaries`.
FERRYWIRE_DEVICE Request masked_add(u64 offset, u32 width, Unit result, u64 value, u64 boundaries) {
    if (width == 4) return {MASKED_ADD, offset, 2, {big_endian(halves(value, boundaries), 0), result}, ON_4_BYTES};
    return {MASKED_ADD, offset, 2, {big_endian(value, boundaries), result}, ON_8_BYTES};
}

// If the `compared` bits equal those of `expected`, the `stored` bits become those of `value`.
FERRYWIRE_DEVICE Request masked_swap(u64 offset, u32 width, Unit result, u64 value, u64 stored, u64 expected = 0,
                                     u64 compared = 0) {
    if (width == 4) {
        Unit operands = big_endian(halves(value, expected), halves(stored, compared));
        return {MASKED_SWAP, offset, 2, {operands, result}, ON_4_BYTES};
    }
    return {MASKED_SWAP, offset, 3, {big_endian(value, expected), big_endian(stored, compared), result}, ON_8_BYTES};
}

// Each is one request on just its own bytes. A loop of 8-byte swaps would block, and would write a
// 4-byte word's neighbour too. The old value lands at `old`: big-endian if it has 4 bytes.
FERRYWIRE_DEVICE Request atomic_request(u64 offset, u32 width, AtomicOp op, u64 value, u64 compare, Local old) {
    constexpr u64 ALL = ~0ull;
    Unit result = segment(old, width);
    switch (op) {
        case AtomicOp::Add: return masked_add(offset, width, result, value, 0);
        case AtomicOp::Xor: return masked_add(offset, width, result, value, ALL);
        case AtomicOp::Swap: return masked_swap(offset, width, result, value, ALL);
        case AtomicOp::And: return masked_swap(offset, width, result, value, ~value);
        case AtomicOp::Or: return masked_swap(offset, width, result, value, value);
        case AtomicOp::CompareSwap: return masked_swap(offset, width, result, value, ALL, compare, ALL);
        case AtomicOp::Load: break;
    }
    return masked_add(offset, width, result, 0, 0);
}

FERRYWIRE_DEVICE bool takes_two_blocks(const Request &request) {
    return HEAD_UNITS + request.payload_units > UNITS_PER_BLOCK;
}

// The request's first 8 bytes, which are also what a doorbell takes.
FERRYWIRE_DEVICE u64 control_word(const Queue &queue, u32 block, const Request &request) {
    return swap_bytes(u64(request.modifier) << MODIFIER_SHIFT | u64(block & BLOCK_COUNT_MASK) << INDEX_SHIFT |
                      u64(request.opcode) << OPCODE_SHIFT | u64(queue.number) << QUEUE_PAIR_SHIFT |
                      (HEAD_UNITS + request.payload_units));
}

FERRYWIRE_DEVICE Unit *block_at(const Queue &queue, u32 block) {
    return reinterpret_cast<Unit *>(queue.blocks + (block & (queue.n_blocks - 1)) * BLOCK);
}

FERRYWIRE_DEVICE void write_request(const Queue &queue, u32 block, const Request &request, bool wants_completion) {
    u64 flags = request.flags | (wants_completion ? WANTS_COMPLETION : 0);
    // Loads come first: one between the stores would wait for those before it to cross PCIe.
    Unit *first = block_at(queue, block), *second = block_at(queue, block + 1);
    Unit control{control_word(queue, block, request), flags << FLAGS_AT % 8 * 8};
    Unit remote = big_endian(queue.remote_heap + request.offset, halves(queue.remote_key, 0));
    first[0] = control;
    first[1] = remote;
    first[2] = request.payload[0];
    first[3] = request.payload[1];
    if (takes_two_blocks(request)) second[0] = request.payload[2];
}

}  // namespace ferrywire::device::mlx5
