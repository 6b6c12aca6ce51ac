//! One name for each element type, whichever protocol describes it. The names are NumPy's.

/// DLPack's type codes from 7 on, each of which has one width.
const NARROW_FLOATS: [&str; 11] = [
    "float8_e3m4",
    "float8_e4m3",
    "float8_e4m3b11fnuz",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
    "float6_e2m3fn",
    "float6_e3m2fn",
    "float4_e2m1fn",
];

pub fn of_dlpack(code: u8, bits: u8, lanes: u16) -> String {
    let name = match code {
        0 => format!("int{bits}"),
        1 => format!("uint{bits}"),
        2 => format!("float{bits}"),
        3 => format!("void{bits}"),
        4 => format!("bfloat{bits}"),
        5 => format!("complex{bits}"),
        6 => "bool".into(),
        _ => match NARROW_FLOATS.get(usize::from(code) - 7) {
            Some(name) => name.to_string(),
            None => format!("DLPack type {code} of {bits} bits"),
        },
    };
    if lanes == 1 { name } else { format!("{name}_x{lanes}") }
}

/// From the buffer protocol's format and item size.
pub fn of_format(format: &str, bytes: usize) -> String {
    let bits = bytes * 8;
    let name = match format.trim_start_matches(['@', '=', '<', '>', '!']) {
        "b" | "h" | "i" | "l" | "q" | "n" => format!("int{bits}"),
        "B" | "H" | "I" | "L" | "Q" | "N" | "c" => format!("uint{bits}"),
        "e" | "f" | "d" | "g" => format!("float{bits}"),
        "Zf" | "Zd" | "Zg" => format!("complex{bits}"),
        "?" => "bool".into(),
        _ => return format.into(),
    };
    in_order(name, format, bytes)
}

/// From the `typestr` of `__cuda_array_interface__`, such as `<f2`.
pub fn of_typestr(typestr: &str, bytes: usize) -> String {
    let bits = bytes * 8;
    let name = match typestr.get(1..2) {
        Some("i") => format!("int{bits}"),
        Some("u") => format!("uint{bits}"),
        Some("f") if bytes == 1 => "float8_e5m2".into(),
        Some("f") => format!("float{bits}"),
        Some("c") => format!("complex{bits}"),
        Some("b") => "bool".into(),
        Some("V") => return format!("void{bits}"),
        _ => return typestr.into(),
    };
    in_order(name, typestr, bytes)
}

fn in_order(name: String, code: &str, bytes: usize) -> String {
    let foreign: &[char] = if cfg!(target_endian = "little") { &['>', '!'] } else { &['<'] };
    if bytes > 1 && code.starts_with(foreign) { format!("byte-swapped {name}") } else { name }
}
