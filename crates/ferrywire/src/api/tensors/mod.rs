//! Named tensors, moved between any two shardings, one whole version at a time.
//!
//! A set `NAME` is these regions:
//!
//! | Name | Region |
//! | --- | --- |
//! | `NAME` | Empty. It reserves the name. |
//! | `NAME#tensors` | The encoded [`Layout`] |
//! | `NAME#SERIAL.INDEX` | Memory of one or more tensors. No two sets have the same serial. |

mod contents;
mod hold;
mod layout;
mod local;
mod moves;
mod overlaps;
mod remote;
mod strided;
mod tensor;
#[cfg(test)]
mod tests;
mod transfer;
mod turnstile;
mod update;

pub use local::Tensors;
pub use remote::RemoteTensors;
pub use tensor::{Shard, Tensor};
pub use update::Update;

// For broadcasts.
pub(super) use hold::Hold;
#[cfg(test)]
pub(super) use layout::Axis;
pub(super) use layout::{Entry, Layout};
pub(super) use moves::Moves;
pub(super) use strided::Strided;
