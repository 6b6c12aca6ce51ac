//! The rocSHMEM headers, for the host and for kernels. Internal to ferrywire: no stable API.

/// Each header's path under the include folder, and its text.
pub fn headers() -> Vec<(String, String)> {
    let headers = include!(concat!(env!("OUT_DIR"), "/headers.rs"));
    headers.map(|(name, text): (&str, &str)| (name.into(), text.into())).into()
}
