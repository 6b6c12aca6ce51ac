//! A line of the PMI-1 wire protocol: `cmd=NAME key=value ...`. `ferrywire run` serves it too.

pub struct Line(pub String);

impl Line {
    pub fn field(&self, key: &str) -> Option<&str> {
        self.0.split_ascii_whitespace().find_map(|pair| pair.strip_prefix(key)?.strip_prefix('='))
    }

    pub fn number<T: std::str::FromStr>(&self, key: &str) -> Option<T> {
        self.field(key)?.parse().ok()
    }
}

/// Values may hold neither spaces nor `=`.
pub fn encode(text: &str) -> String {
    crate::key::hex(text.as_bytes())
}

pub fn decode(hex: &str) -> Option<String> {
    let byte = |at| u8::from_str_radix(hex.get(at..at + 2)?, 16).ok();
    String::from_utf8((0..hex.len()).step_by(2).map(byte).collect::<Option<_>>()?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn any_text_survives_a_line(text in ".*") {
            let line = Line(format!("cmd=get_result rc=0 value={} values=x\n", encode(&text)));
            assert_eq!(line.field("value").and_then(decode), Some(text.clone()));
            decode(&text);
        }
    }
}
