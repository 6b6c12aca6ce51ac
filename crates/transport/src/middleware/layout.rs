//! Has the C compiler check bindings against the installed headers.

use std::io::Write;
use std::process::{Command, Stdio};

/// C assertions that each listed field has Rust's offset and size. Where a structure is marked
/// `ours`, Rust allocates it, so it must also be at least as large as C's.
macro_rules! fields {
    ($prefix:literal; $($(#[$ours:ident])? $name:ident { $($field:ident)* })*) => {{
        let mut source = String::new();
        $(
            let c = concat!($prefix, stringify!($name));
            $(
                let _ = stringify!($ours);
                source += &format!("CHECK(sizeof({c}) <= {});\n", size_of::<$name>());
            )?
            $(
                let field = stringify!($field).trim_start_matches("r#");
                let offset = std::mem::offset_of!($name, $field);
                let size = $crate::middleware::layout::size_of_field(|whole: &$name| &whole.$field);
                source += &format!("CHECK(offsetof({c}, {field}) == {offset});\n");
                source += &format!("CHECK(sizeof((({c} *)0)->{field}) == {size});\n");
            )*
        )*
        source
    }};
}

macro_rules! constants {
    ($($name:ident)*) => {
        [$(format!("CHECK((long long){} == {}LL);\n", stringify!($name), $name as i64)),*].concat()
    };
}

pub(crate) use {constants, fields};

pub fn size_of_field<T, F>(_: fn(&T) -> &F) -> usize {
    size_of::<F>()
}

fn compile(source: &str) -> Result<(), String> {
    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-xc", "-"])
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

pub fn check(headers: &[&str], package: &str, checks: &str) {
    let includes: String = headers.iter().map(|header| format!("#include <{header}>\n")).collect();
    if compile(&includes).is_err() {
        return ferrywire_test_support::skip(package);
    }
    let source =
        format!("#include <stddef.h>\n{includes}#define CHECK(x) _Static_assert(x, #x)\n{checks}");
    compile(&source).unwrap_or_else(|errors| panic!("{errors}"));
}
