//! Prints where the stand-in libraries are, for tests that are not written in Rust.

use ferrywire_test_gpu::Driver;

fn main() {
    println!("cuda={}", Driver::Cuda.library().display());
    println!("hip={}", Driver::Hip.library().display());
    println!("nic={}", ferrywire_test_gpu::nic_library().display());
}
