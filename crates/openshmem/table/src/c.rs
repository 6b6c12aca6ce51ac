//! Writes the C headers.

use std::collections::BTreeMap;

use crate::Routine;
use crate::table::{self, Row};
use crate::types::Types;

/// Each header's path below the include folder, and its text.
pub fn headers() -> Vec<(&'static str, String)> {
    let sections = table::sections();
    let of = |prefix: &'static str| {
        sections.iter().filter(move |(_, rows)| rows.iter().all(|row| row.prefix == prefix))
    };
    let declarations = |prefix, twin: &str| -> String {
        let section = |(title, rows): &(&str, Vec<Row>)| {
            let routines = rows.iter().flat_map(Row::routines);
            let lines: String = routines.map(|routine| declaration(&routine, twin)).collect();
            format!("/* {title} */\n{lines}\n")
        };
        of(prefix).map(section).collect()
    };
    let generics =
        |prefix| of(prefix).flat_map(|section| &section.1).filter_map(generic).collect::<String>();
    let lists: BTreeMap<_, _> = (of("shmem").flat_map(|section| &section.1))
        .filter(|row| row.selector.is_some())
        .map(|row| (row.types[0].0, associations(row.types[0])))
        .collect();
    let fill = |template: &str, declarations: String, generics: String| {
        template
            .replace("@VERSION@", env!("CARGO_PKG_VERSION"))
            .replace("@DECLARATIONS@\n", &declarations)
            .replace("@GENERICS@\n", &generics)
    };
    let standard = lists.into_values().collect::<String>() + "\n" + &generics("shmem");
    let twins = declarations("shmem", "p") + &declarations("shmemx", "p");
    vec![
        (
            "shmem.h",
            fill(include_str!("../include/shmem.h.in"), declarations("shmem", ""), standard),
        ),
        (
            "shmemx.h",
            fill(
                include_str!("../include/shmemx.h.in"),
                declarations("shmemx", ""),
                generics("shmemx"),
            ),
        ),
        ("pshmem.h", fill(include_str!("../include/pshmem.h.in"), twins, String::new())),
        ("mpp/shmem.h", "#include \"../shmem.h\"\n".into()),
        ("mpp/shmemx.h", "#include \"../shmemx.h\"\n".into()),
        ("mpp/pshmem.h", "#include \"../pshmem.h\"\n".into()),
    ]
}

fn declaration(routine: &Routine<'_>, twin: &str) -> String {
    let spell = |c: &str| routine.element.map_or(c.into(), |element| c.replace('T', element.c));
    let parameters: Vec<_> = routine.parameters.iter().map(|(c, name)| spell(c) + name).collect();
    let list = if parameters.is_empty() { "void".into() } else { parameters.join(", ") };
    let attribute = if routine.name == "shmem_global_exit" { "SHMEM_NORETURN_ " } else { "" };
    format!("{attribute}{}{twin}{}({list});\n", spell(routine.returns), routine.name)
}

/// A macro that lists a `_Generic` association for each distinct type.
fn associations(types: Types) -> String {
    let mut seen = Vec::new();
    let mut lines = Vec::new();
    for element in types.iter() {
        if !seen.contains(&element.underlying) {
            seen.push(element.underlying);
            let function = format!("prefix##{}##suffix", element.name);
            let forms = ["", "const ", "volatile "]
                .map(|form| format!("{form}{} *: {function}", element.c));
            lines.push(format!("    {}", forms.join(", ")));
        }
    }
    format!("#define SHMEM_{}_TYPES_(prefix, suffix) \\\n{}\n", types.0, lines.join(", \\\n"))
}

fn generic(row: &Row) -> Option<String> {
    let selector = row.selector?;
    let prefix = row.prefix;
    let stem = row.parse().1.replace('#', "");
    let list = |context| format!("SHMEM_{}_TYPES_({prefix}_{context}, _{stem})", row.types[0].0);
    let with_context = if row.context {
        format!(
            "shmem_ctx_t: _Generic(SHMEM_ARG1_(__VA_ARGS__, 0), {}, default: shmem_unsupported_type_), \\\n    ",
            list("ctx_")
        )
    } else {
        String::new()
    };
    Some(format!(
        "#define {prefix}_{stem}(...) _Generic(SHMEM_ARG{selector}_(__VA_ARGS__, 0), \\\n    \
         {with_context}{})(__VA_ARGS__)\n",
        list("")
    ))
}
