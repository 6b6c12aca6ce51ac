//! The specification's tables of types, for 64-bit Linux.

#[derive(Clone, Copy)]
pub struct Type {
    /// As it appears in a routine's name.
    pub name: &'static str,
    pub c: &'static str,
    /// The type that `c` is a typedef of, or `c` itself: a generic selection lists it once.
    pub underlying: &'static str,
    pub rust: &'static str,
}

const fn basic(name: &'static str, c: &'static str, rust: &'static str) -> Type {
    Type { name, c, underlying: c, rust }
}

const fn alias(name: &'static str, c: &'static str, of: Type) -> Type {
    Type { name, c, ..of }
}

const CHAR: Type = basic("char", "char", "c_char");
const SCHAR: Type = basic("schar", "signed char", "i8");
const SHORT: Type = basic("short", "short", "i16");
const INT: Type = basic("int", "int", "i32");
const LONG: Type = basic("long", "long", "i64");
const LONGLONG: Type = basic("longlong", "long long", "i64");
const UCHAR: Type = basic("uchar", "unsigned char", "u8");
const USHORT: Type = basic("ushort", "unsigned short", "u16");
const UINT: Type = basic("uint", "unsigned int", "u32");
const ULONG: Type = basic("ulong", "unsigned long", "u64");
const ULONGLONG: Type = basic("ulonglong", "unsigned long long", "u64");
const INT8: Type = alias("int8", "int8_t", SCHAR);
const INT16: Type = alias("int16", "int16_t", SHORT);
const INT32: Type = alias("int32", "int32_t", INT);
const INT64: Type = alias("int64", "int64_t", LONG);
const UINT8: Type = alias("uint8", "uint8_t", UCHAR);
const UINT16: Type = alias("uint16", "uint16_t", USHORT);
const UINT32: Type = alias("uint32", "uint32_t", UINT);
const UINT64: Type = alias("uint64", "uint64_t", ULONG);
const SIZE: Type = alias("size", "size_t", ULONG);
const PTRDIFF: Type = alias("ptrdiff", "ptrdiff_t", LONG);

const FLOATS: &[Type] = &[basic("float", "float", "f32"), basic("double", "double", "f64")];
const LONG_DOUBLE: &[Type] = &[basic("longdouble", "long double", "LongDouble")];
const COMPLEX: &[Type] = &[
    basic("complexf", "float _Complex", "Complex<f32>"),
    basic("complexd", "double _Complex", "Complex<f64>"),
];
const OLD_WORDS: &[Type] = &[INT, LONG, LONGLONG];
const BIT_WORDS: &[Type] = &[UINT, ULONG, ULONGLONG, INT32, INT64, UINT32, UINT64];
const SMALL_BITS: &[Type] = &[UCHAR, USHORT, INT8, INT16, UINT8, UINT16];
const SMALL_SIGNED: &[Type] = &[CHAR, SCHAR, SHORT];

/// A named list of types, in parts.
#[derive(Clone, Copy)]
pub struct Types(pub &'static str, &'static [&'static [Type]]);

impl Types {
    pub fn iter(self) -> impl Iterator<Item = Type> {
        self.1.iter().flat_map(|part| part.iter().copied())
    }
}

pub const RMA: Types = Types(
    "RMA",
    &[SMALL_SIGNED, OLD_WORDS, SMALL_BITS, BIT_WORDS, &[SIZE, PTRDIFF], FLOATS, LONG_DOUBLE],
);
pub const ARITHMETIC: Types = Types(
    "ARITHMETIC",
    &[
        SMALL_SIGNED,
        OLD_WORDS,
        SMALL_BITS,
        BIT_WORDS,
        &[SIZE, PTRDIFF],
        FLOATS,
        LONG_DOUBLE,
        COMPLEX,
    ],
);
pub const BITWISE: Types = Types("BITWISE", &[SMALL_BITS, BIT_WORDS, &[SIZE]]);
pub const AMO: Types = Types("AMO", &[OLD_WORDS, BIT_WORDS, &[SIZE, PTRDIFF]]);
pub const EXTENDED_AMO: Types =
    Types("EXTENDED_AMO", &[OLD_WORDS, BIT_WORDS, &[SIZE, PTRDIFF], FLOATS]);
pub const BITWISE_AMO: Types = Types("BITWISE_AMO", &[BIT_WORDS]);
pub const WAITED: Types =
    Types("WAITED", &[&[SHORT, USHORT], OLD_WORDS, BIT_WORDS, &[SIZE, PTRDIFF]]);

pub const OLD_AMO: Types = Types("OLD_AMO", &[OLD_WORDS]);
pub const OLD_EXTENDED_AMO: Types = Types("OLD_EXTENDED_AMO", &[OLD_WORDS, FLOATS]);
pub const OLD_BITWISE: Types = Types("OLD_BITWISE", &[&[SHORT], OLD_WORDS]);
pub const OLD_ORDERED: Types = Types("OLD_ORDERED", &[&[SHORT], OLD_WORDS, FLOATS, LONG_DOUBLE]);
pub const OLD_ARITHMETIC: Types =
    Types("OLD_ARITHMETIC", &[&[SHORT], OLD_WORDS, FLOATS, LONG_DOUBLE, COMPLEX]);

// Routines that name a width instead of a type.
const WIDE: &[Type] = &[basic("32", "void", "[u8; 4]"), basic("64", "void", "[u8; 8]")];
const OTHER_WIDTHS: &[Type] =
    &[basic("8", "void", "u8"), basic("16", "void", "[u8; 2]"), basic("128", "void", "[u8; 16]")];
const BYTES: &[Type] = &[basic("mem", "void", "u8")];
pub const SIZES: Types = Types("SIZES", &[OTHER_WIDTHS, WIDE]);
pub const OLD_SIZES: Types = Types("OLD_SIZES", &[WIDE]);
pub const MEM: Types = Types("MEM", &[BYTES]);
