//! The rocSHMEM headers, for the host and for kernels. Internal to ferrywire: no stable API.

/// Each header's path under the include folder, and its text.
pub fn headers() -> Vec<(String, String)> {
    vec![("rocshmem/layout.hpp".into(), include_str!("../include/rocshmem/layout.hpp").into())]
}
