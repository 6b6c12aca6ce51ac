//! The manual's list of variables is the table's.

use std::fmt::Write;

use ferrywire_host::variables::{ECOSYSTEMS, Grammar, Variable};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/settings.md");
const MARK: &str = "<!-- From here on, `UPDATE_DOCS=1 cargo test manual` writes this page. -->\n";

fn row(variable: &Variable, is_own: bool) -> String {
    let names: Vec<_> = variable.names().map(|name| format!("`{name}`")).collect();
    let takes = match variable.grammar {
        Grammar::Number(_, least, i64::MAX) => format!("{least} or more"),
        Grammar::Number(_, least, most) => format!("{least} to {most}"),
        _ => variable.takes(),
    };
    let feeds = variable.setting.filter(|_| !is_own).map(|setting| format!("Sets `{setting}`. "));
    let meaning = feeds.unwrap_or_default() + variable.meaning;
    format!("| {} | {takes} | {} |\n", names.join(", "), meaning.trim_end())
}

fn tables() -> String {
    let mut text = String::new();
    for (index, ecosystem) in ECOSYSTEMS.iter().enumerate() {
        writeln!(text, "\n## Read by {}\n", ecosystem.reader).unwrap();
        text += "| Variable | Takes | Meaning |\n| --- | --- | --- |\n";
        text.extend(ecosystem.variables.iter().map(|variable| row(variable, index == 0)));
    }
    text
}

#[test]
fn the_manual_lists_every_variable() {
    let page = std::fs::read_to_string(PAGE).unwrap();
    let (prose, listed) = page.split_once(MARK).unwrap();
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(PAGE, format!("{prose}{MARK}{}", tables())).unwrap();
    } else {
        assert!(listed == tables(), "docs/settings.md is out of date: {MARK}");
    }
}
