//! The variables of the OpenSHMEM specification, of rocSHMEM, and of the compiler wrappers.

use super::Grammar::{Choice, Devices, HeapSize, Presence, Text};
use super::{Ecosystem, Variable};
use crate::{lists, unquote};

pub static OPENSHMEM: Ecosystem = Ecosystem {
    reader: "OpenSHMEM",
    variables: &[
        Variable::new("SHMEM_SYMMETRIC_SIZE", HeapSize, "The size of the heap: 256M by default.")
            .or(&["SMA_SYMMETRIC_SIZE"]),
        Variable::new("SHMEM_VERSION", Presence, "Print the version at the start.")
            .or(&["SMA_VERSION"]),
        Variable::new("SHMEM_INFO", Presence, "Print these variables at the start.")
            .or(&["SMA_INFO"]),
        Variable::new("SHMEM_DEBUG", Presence, "Log at `debug`.").or(&["SMA_DEBUG"]),
        Variable::new(
            "ROCSHMEM_HCA_LIST",
            Devices(|text, host| lists::rocshmem(text, None, host)),
            "A list for each rank of a host, with `;` between.",
        )
        .feeds("devices"),
        Variable::new(
            "FERRYWIRE_ALLTOALLV",
            Choice(&["auto", "get", "put", "copy"]),
            "The algorithm. `copy` is rocSHMEM's name for `put`.",
        ),
        Variable::new(
            "FERRYWIRE_SHMEM_HEAP",
            Choice(&["host", "gpu"]),
            "The memory of the C library's heap: `host` by default.",
        ),
        Variable::new("FERRYWIRE_CC", Text, "The compiler that `oshcc` runs: `cc` by default."),
        Variable::new("FERRYWIRE_CXX", Text, "The compiler that `oshc++` runs: `c++` by default."),
    ],
};

/// The specification takes any real number, and ignores whatever follows the multiplier.
pub(super) fn heap_size(text: &str) -> Option<u64> {
    let text = unquote(text).to_ascii_lowercase();
    let (number, suffix) =
        text.split_at(text.find(['k', 'm', 'g', 't', 'b']).unwrap_or(text.len()));
    let power = suffix.chars().next().map_or(Some(0), |unit| "bkmgt".find(unit))?;
    let bytes = (number.trim_end().parse::<f64>().ok()? * 1024_f64.powi(power as i32)).ceil();
    (0.0..=(1_u64 << 55) as f64).contains(&bytes).then_some(bytes as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn heap_sizes_follow_the_specification() {
        for (text, bytes) in [
            ("'20m'", 20_971_520),
            ("3.1M", 3_250_586),
            (".5m", 1 << 19),
            ("20kk", 20 << 10),
            (" 2 GiB\n", 2 << 30),
            ("1t", 1 << 40),
            ("1e3", 1000),
            ("4096B", 4096),
            ("0", 0),
        ] {
            assert_eq!(heap_size(text), Some(bytes), "{text}");
        }
        for text in ["", "m", "-1", "12x", "1,5G", "nan", "inf", "1e30", "１m"] {
            assert_eq!(heap_size(text), None, "{text}");
        }
    }
}
