//! The table of OpenSHMEM routines, and the C headers and Rust exports generated from it.
//! Internal to ferrywire: no stable API.

mod c;
mod rust;
mod table;
mod types;

pub use c::headers;
pub use rust::exports;
use table::Row;
use types::Type;

/// One function of the library.
struct Routine<'a> {
    row: &'a Row,
    name: String,
    element: Option<Type>,
    returns: &'a str,
    /// C types and names; `...` has no name.
    parameters: Vec<(&'a str, &'a str)>,
    has_context: bool,
}

impl Row {
    /// The return type, the name and the parameters.
    fn parse(&self) -> (&str, &str, Vec<(&str, &str)>) {
        fn declaration(text: &str) -> (&str, &str) {
            text.split_at(text.rfind([' ', '*']).map_or(text.len(), |end| end + 1))
        }
        let (head, list) = self.signature.trim_end_matches(')').split_once('(').unwrap_or_default();
        let (returns, name) = declaration(head);
        let parameters = list.split(", ").filter(|parameter| *parameter != "void");
        (returns, name, parameters.map(declaration).collect())
    }

    fn routines(&self) -> Vec<Routine<'_>> {
        let (returns, stem, parameters) = self.parse();
        let routine = |name, element, has_context: bool| {
            let context = has_context.then_some(("shmem_ctx_t ", "ctx"));
            let parameters = context.into_iter().chain(parameters.iter().copied()).collect();
            Routine { row: self, name, element, returns, parameters, has_context }
        };
        if self.types.is_empty() {
            return vec![routine(stem.into(), None, false)];
        }
        let mut routines = Vec::new();
        for has_context in [false, true].into_iter().filter(|&has| self.context || !has) {
            let prefix = format!("{}{}", self.prefix, if has_context { "_ctx" } else { "" });
            for element in self.types.iter().flat_map(|types| types.iter()) {
                let name = match element.c {
                    "void" => format!("{prefix}_{}", stem.replace('#', element.name)),
                    _ => format!("{prefix}_{}_{}", element.name, stem.replace('#', "")),
                };
                routines.push(routine(name, Some(element), has_context));
            }
        }
        routines
    }
}

/// The name of every function that the library exports, the profiling twins included.
pub fn symbols() -> Vec<String> {
    let sections = table::sections();
    let routines = sections.iter().flat_map(|section| &section.1).flat_map(Row::routines);
    routines.flat_map(|routine| [format!("p{}", routine.name), routine.name]).collect()
}
