//! Kernels get the NIC's formats from a header, which is generated from `ferrywire_mlx5::format`.

use std::fs;

use ferrywire_mlx5::format::CONSTANTS;

const PATH: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/../../../crates/openshmem/device/include/rocshmem/mlx5/format.hpp"
);

const START: &str = "\
// The numbers in the NIC's formats. Generated from crates/mlx5/src/format.rs, by
// `UPDATE_DOCS=1 cargo test -p ferrywire-test-mlx5 header`.
#pragma once

namespace ferrywire::device::mlx5 {
";

#[test]
fn the_kernels_header_is_up_to_date() {
    let mut text = START.to_owned();
    for &(comment, name, value) in CONSTANTS {
        if !comment.is_empty() {
            text += &format!("\n//{}\n", comment.join("\n//"));
        }
        text += &format!("constexpr unsigned {name} = {value:#x};\n");
    }
    text += "\n}  // namespace ferrywire::device::mlx5\n";
    if std::env::var_os("UPDATE_DOCS").is_some() {
        fs::write(PATH, &text).unwrap();
    }
    assert_eq!(fs::read_to_string(PATH).unwrap(), text, "its first lines say how to update it");
}
