//! Has the C compiler check hand-written bindings against the installed headers.

use std::io::Write;
use std::process::{Command, Stdio};

/// C assertions that each listed field has Rust's offset and size.
///
/// C's name for a type is the prefix and then Rust's name, or the one after `as`. An operator in
/// brackets compares Rust's size of the whole with C's: `[>=]` where Rust allocates the structure,
/// and `[<=]` where it declares only the start. `field = "a.b"` names a field that C nests.
#[macro_export]
macro_rules! fields {
    ($prefix:literal; $(
        $name:ident $(as $c:literal)? $([$relation:tt])? { $($field:ident $(= $path:literal)?)* }
    )*) => {{
        let mut source = String::new();
        $(
            let c = format!("{}{}", $prefix, [stringify!($name) $(, $c)?].last().unwrap());
            $(
                let (size, relation) = (size_of::<$name>(), stringify!($relation));
                source += &format!("CHECK({size} {relation} sizeof({c}));\n");
            )?
            $(
                let field = *[stringify!($field) $(, $path)?].last().unwrap();
                let field = field.trim_start_matches("r#");
                let offset = std::mem::offset_of!($name, $field);
                let size = $crate::headers::size_of_field(|whole: &$name| &whole.$field);
                source += &format!("CHECK(offsetof({c}, {field}) == {offset});\n");
                source += &format!("CHECK(sizeof((({c} *)0)->{field}) == {size});\n");
            )*
        )*
        source
    }};
}

/// C assertions of constants that have the same name in Rust, then of `"C expression" = value`.
#[macro_export]
macro_rules! constants {
    ($($same:ident)* $(; $($c:literal = $rust:expr),* $(,)?)?) => {
        [
            $($crate::headers::equal(stringify!($same), $same as i64),)*
            $($($crate::headers::equal($c, $rust as i64),)*)?
        ]
        .concat()
    };
}

/// A C assertion of an expression's value.
pub fn equal(expression: &str, value: i64) -> String {
    format!("CHECK((long long)({expression}) == {value}LL);\n")
}

pub fn size_of_field<T, F>(_: fn(&T) -> &F) -> usize {
    size_of::<F>()
}

/// Panics unless `checks` hold. Without the headers, it skips for want of `package`.
#[track_caller]
pub fn check(package: &str, headers: &[&str], flags: &[&str], checks: &str) {
    let includes: String = headers.iter().map(|header| format!("#include <{header}>\n")).collect();
    if compile(&includes, flags).is_err() {
        return crate::skip(package);
    }
    let source =
        format!("#include <stddef.h>\n{includes}#define CHECK(x) _Static_assert(x, #x)\n{checks}");
    compile(&source, flags).unwrap_or_else(|errors| panic!("{errors}"));
}

fn compile(source: &str, flags: &[&str]) -> Result<(), String> {
    let mut compiler = Command::new("cc")
        // Before the flags, which may name another language.
        .arg("-xc")
        .args(flags)
        .args(["-fsyntax-only", "-"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .expect("a C compiler is installed");
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    let output = compiler.wait_with_output().unwrap();
    if output.status.success() {
        Ok(())
    } else {
        Err(String::from_utf8_lossy(&output.stderr).into())
    }
}

#[cfg(test)]
mod tests {
    #[repr(C)]
    struct Swapped {
        iov_len: usize,
        iov_base: usize,
    }

    #[test]
    #[should_panic(expected = "offsetof(struct iovec, iov_len) == 0")]
    fn a_misplaced_field_fails() {
        let checks = fields! { "struct "; Swapped as "iovec" [==] { iov_len iov_base } };
        super::check("libc6-dev", &["sys/uio.h"], &[], &checks);
    }
}
