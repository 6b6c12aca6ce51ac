//! The variables of the OpenSHMEM specification, of rocSHMEM, and of the compiler wrappers.

use super::Grammar::{Choice, Devices, Size, Switch, Text};
use super::{Ecosystem, Variable};
use crate::lists;

pub static OPENSHMEM: Ecosystem = Ecosystem {
    reader: "OpenSHMEM",
    variables: &[
        Variable::new("SHMEM_SYMMETRIC_SIZE", Size(0), "The size of the heap: 256M by default.")
            .or(&["SMA_SYMMETRIC_SIZE"]),
        Variable::new("SHMEM_VERSION", Switch, "Print the version at the start.")
            .or(&["SMA_VERSION"]),
        Variable::new("SHMEM_INFO", Switch, "Print these variables at the start.")
            .or(&["SMA_INFO"]),
        Variable::new("SHMEM_DEBUG", Switch, "Log at `debug`.").or(&["SMA_DEBUG"]),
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
        Variable::new("FERRYWIRE_CC", Text, "The compiler that `oshcc` runs: `cc` by default."),
        Variable::new("FERRYWIRE_CXX", Text, "The compiler that `oshc++` runs: `c++` by default."),
    ],
};
