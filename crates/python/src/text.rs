//! The engine's messages, made fit for users' terminals and logs.

use ferrywire_host::text::is_unprintable;

/// A peer chooses part of some messages, and so their length.
const MAX_MESSAGE: usize = 4096;

const SECRET_PREFIX: &str = "unnamed-";
/// Enough digits of a secret name to tell regions apart. Messages get passed on; the name must not.
const SECRET_SHOWN: usize = 6;
const SECRET_DIGITS: usize = 32;

/// Escapes control characters, shortens secret names, and calls a cache's arrays by its name.
pub fn message(text: &str) -> String {
    let mut shown = String::new();
    let mut rest = text;
    while let Some(next) = rest.chars().next() {
        if shown.len() >= MAX_MESSAGE {
            shown.push_str("...");
            break;
        }
        if let Some(len) = array_suffix_len(rest) {
            rest = &rest[len..];
        } else if starts_with_secret(rest) {
            shown.push_str(&rest[..SECRET_PREFIX.len() + SECRET_SHOWN]);
            shown.push_str("...");
            rest = &rest[SECRET_PREFIX.len() + SECRET_DIGITS..];
        } else {
            if is_unprintable(next) {
                shown.extend(next.escape_default());
            } else {
                shown.push(next);
            }
            rest = &rest[next.len_utf8()..];
        }
    }
    shown
}

fn starts_with_secret(text: &str) -> bool {
    let digits = text.strip_prefix(SECRET_PREFIX).and_then(|rest| rest.get(..SECRET_DIGITS));
    digits.is_some_and(|digits| digits.bytes().all(|digit| digit.is_ascii_hexdigit()))
}

/// The length of the `#0/4:2x512` that `text` starts with, if that ends a quoted name.
fn array_suffix_len(text: &str) -> Option<usize> {
    let mut rest = text;
    for separator in ['#', '/', ':', 'x'] {
        let number = rest.strip_prefix(separator)?;
        rest = number.trim_start_matches(|next: char| next.is_ascii_digit());
        if rest.len() == number.len() {
            return None;
        }
    }
    rest.starts_with('"').then_some(text.len() - rest.len())
}
