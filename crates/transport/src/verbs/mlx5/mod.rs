//! Queues worked directly in a ConnectX NIC's memory, with no driver on the data path: by a link
//! (`direct`), or by whoever they are [`lent`] to.

mod direct;
mod layouts;
pub mod lent;
mod syndromes;
pub mod sys;

pub(super) use direct::DirectQueues;
pub use layouts::Layouts;
pub use syndromes::{explain, verbs_status};
