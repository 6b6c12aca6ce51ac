//! Writes the library's exported functions, each a single call.

use crate::Routine;
use crate::table::{self, Row};

/// Rust source for every routine and its profiling twin.
pub fn exports() -> String {
    let sections = table::sections();
    let routines = sections.iter().flat_map(|section| &section.1).flat_map(Row::routines);
    routines.flat_map(|routine| ["", "p"].map(|twin| export(&routine, twin))).collect()
}

fn export(routine: &Routine<'_>, twin: &str) -> String {
    let name = &routine.name;
    let element = routine.element.map_or("", |element| element.rust);
    let by_value = routine.returns == "T " || routine.parameters.iter().any(|(c, _)| *c == "T ");
    if by_value && element == "LongDouble" {
        return format!("forward_to_c!({twin}{name}, ferrywire_{name});\n");
    }
    let parameters = routine.parameters.iter().filter(|(_, name)| !name.is_empty());
    let parameters: Vec<_> =
        parameters.map(|(c, name)| format!("{name}: {}", rust_type(c, element))).collect();
    let body = (routine.row.body)
        .replace("CALL", &format!("&\"{name}\""))
        .replace("CTX", if routine.has_context { "ctx" } else { "ContextHandle::DEFAULT" })
        .replace("SET", "ActiveSet(PE_start, logPE_stride, PE_size, pSync)")
        .replace("<T>", &format!("<{element}>"));
    format!(
        "#[unsafe(no_mangle)] unsafe extern \"C\" fn {twin}{name}({}) -> {} {{ unsafe {{ {body} }} }}\n",
        parameters.join(", "),
        if routine.returns == "void " { "()".into() } else { rust_type(routine.returns, element) },
    )
}

fn rust_type(c: &str, element: &str) -> String {
    if let Some(pointee) = c.strip_suffix('*') {
        return match pointee.strip_prefix("const ") {
            Some(pointee) => format!("*const {}", rust_type(pointee, element)),
            None => format!("*mut {}", rust_type(pointee, element)),
        };
    }
    match c.trim() {
        "T" => element,
        "void" | "char" => "u8",
        "int" => "i32",
        "long" => "i64",
        "uint64_t" => "u64",
        "size_t" => "usize",
        "ptrdiff_t" => "isize",
        "shmem_ctx_t" => "ContextHandle",
        "shmem_ctx_session_config_t" => "SessionConfig",
        "shmem_team_t" => "TeamHandle",
        "shmem_team_config_t" => "TeamConfig",
        other => panic!("the table uses {other}, which has no Rust type"),
    }
    .into()
}
