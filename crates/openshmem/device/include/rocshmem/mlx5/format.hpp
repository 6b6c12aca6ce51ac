// The numbers in the NIC's formats. Generated from crates/mlx5/src/format.rs, by
// `UPDATE_DOCS=1 cargo test -p ferrywire-test-mlx5 header`.
#pragma once

namespace ferrywire::device::mlx5 {

// A request is made of units, and starts on a block of the send queue. In bytes.
constexpr unsigned UNIT = 0x10;
constexpr unsigned BLOCK = 0x40;

// A request's first 64 bits. The lowest byte is its length in units.
constexpr unsigned MODIFIER_SHIFT = 0x38;
constexpr unsigned INDEX_SHIFT = 0x28;
constexpr unsigned OPCODE_SHIFT = 0x20;
constexpr unsigned QUEUE_PAIR_SHIFT = 0x8;

// Where that length is
constexpr unsigned UNITS_AT = 0x7;

// Opcodes
constexpr unsigned WRITE = 0x8;
constexpr unsigned SEND = 0xa;
constexpr unsigned READ = 0x10;
constexpr unsigned FETCH_AND_ADD = 0x12;
constexpr unsigned MASKED_SWAP = 0x14;
constexpr unsigned MASKED_ADD = 0x15;

// The modifiers that give a masked atomic its width
constexpr unsigned ON_4_BYTES = 0x8;
constexpr unsigned ON_8_BYTES = 0x9;

// The byte of a request that holds its flags, and the flags
constexpr unsigned FLAGS_AT = 0xb;
constexpr unsigned WANTS_COMPLETION = 0x8;
constexpr unsigned AWAITS_READS = 0x80;

// Set in a length that its bytes follow.
constexpr unsigned IS_INLINE = 0x80000000;

// Offsets in the last 64 bytes of a completion entry. The last byte has the opcode in its
// high half, and the lap in its lowest bit.
constexpr unsigned BYTE_COUNT_AT = 0x2c;
constexpr unsigned VENDOR_SYNDROME_AT = 0x36;
constexpr unsigned SYNDROME_AT = 0x37;
constexpr unsigned INDEX_AT = 0x3c;
constexpr unsigned OPCODE_AT = 0x3f;

// A completion entry's opcodes
constexpr unsigned SENT = 0x0;
constexpr unsigned RECEIVED = 0x2;
constexpr unsigned SEND_FAILED = 0xd;
constexpr unsigned RECEIVE_FAILED = 0xe;
constexpr unsigned NEVER_WRITTEN = 0xf;

// The bits that a doorbell record holds of a count of blocks, and of completion entries
constexpr unsigned BLOCK_COUNT_MASK = 0xffff;
constexpr unsigned ENTRY_COUNT_MASK = 0xffffff;

}  // namespace ferrywire::device::mlx5
