//! The numbers in the NIC's formats. The header that GPU kernels use is generated from these.

macro_rules! constants {
    ($($(#[doc = $doc:literal])* $name:ident: $type:ty = $value:expr;)*) => {
        $($(#[doc = $doc])* pub const $name: $type = $value;)*
        /// Each constant's comment, name and value.
        pub const CONSTANTS: &[(&[&str], &str, u32)] =
            &[$((&[$($doc),*], stringify!($name), $name as u32)),*];
    };
}

constants! {
    /// A request is made of units, and starts on a block of the send queue. In bytes.
    UNIT: u32 = 16;
    BLOCK: u32 = 64;

    /// A request's first 64 bits. The lowest byte is its length in units.
    MODIFIER_SHIFT: u32 = 56;
    INDEX_SHIFT: u32 = 40;
    OPCODE_SHIFT: u32 = 32;
    QUEUE_PAIR_SHIFT: u32 = 8;

    /// Where that length is
    UNITS_AT: usize = 7;

    /// Opcodes
    WRITE: u8 = 0x08;
    SEND: u8 = 0x0a;
    READ: u8 = 0x10;
    FETCH_AND_ADD: u8 = 0x12;
    MASKED_SWAP: u8 = 0x14;
    MASKED_ADD: u8 = 0x15;

    /// The modifiers that give a masked atomic its width
    ON_4_BYTES: u8 = 0x08;
    ON_8_BYTES: u8 = 0x09;

    /// The byte of a request that holds its flags, and the flags
    FLAGS_AT: usize = 11;
    WANTS_COMPLETION: u8 = 0x08;
    AWAITS_READS: u8 = 0x80;

    /// Set in a length that its bytes follow.
    IS_INLINE: u32 = 1 << 31;

    /// Offsets in the last 64 bytes of a completion entry. The last byte has the opcode in its
    /// high half, and the lap in its lowest bit.
    BYTE_COUNT_AT: usize = 44;
    VENDOR_SYNDROME_AT: usize = 54;
    SYNDROME_AT: usize = 55;
    INDEX_AT: usize = 60;
    OPCODE_AT: usize = 63;

    /// A completion entry's opcodes
    SENT: u8 = 0;
    RECEIVED: u8 = 2;
    SEND_FAILED: u8 = 13;
    RECEIVE_FAILED: u8 = 14;
    NEVER_WRITTEN: u8 = 15;

    /// The bits that a doorbell record holds of a count of blocks, and of completion entries
    BLOCK_COUNT_MASK: u32 = 0xffff;
    ENTRY_COUNT_MASK: u32 = 0xff_ffff;
}
