//! What a region's name tells the engine.
//!
//! A name `base#...` is part of `base`, as the layers of a paged cache are. A base that comes from
//! [`secret_name`] is shown only to a peer that knows it already.

use crate::error::Result;
use crate::random::random_token;

const SECRET_PREFIX: &str = "unnamed-";
const SECRET_DIGITS: usize = 32;

/// A name that no peer can guess or list. Whoever is told it can look the region up.
pub fn secret_name() -> Result<String> {
    Ok(format!("{SECRET_PREFIX}{}", random_token()?))
}

/// The whole that a name is part of.
pub(crate) fn base_of(name: &str) -> Option<&str> {
    name.rsplit_once('#').map(|(base, _)| base)
}

/// The secret that a name starts with, if it has one.
pub(crate) fn secret_of(name: &str) -> Option<&str> {
    let digits = name.strip_prefix(SECRET_PREFIX)?.get(..SECRET_DIGITS)?;
    let is_secret = digits.bytes().all(|digit| digit.is_ascii_hexdigit());
    is_secret.then(|| &name[..SECRET_PREFIX.len() + SECRET_DIGITS])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_random_name_is_a_secret() {
        let name = secret_name().unwrap();
        assert_ne!(name, secret_name().unwrap());
        assert_eq!(secret_of(&name), Some(&*name));
        assert_eq!(secret_of(&format!("{name}#0/2")), Some(&*name));
        for public in ["kv", "unnamed-1", &name[..name.len() - 1], &"unnamed-é".repeat(9)] {
            assert_eq!(secret_of(public), None, "{public}");
        }
    }
}
