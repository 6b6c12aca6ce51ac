//! One source's tensors to many receivers, which pass pieces on as they arrive.
//!
//! It is built on messages, leases and reads, and the calling threads drive it. One round is:
//!
//! | From | Message | Meaning |
//! | --- | --- | --- |
//! | Source | `Offer` | There is a new version. |
//! | Receiver | `Ready` | Its program is in `receive`. |
//! | Source | `Start` | Who feeds it: the source or a relay. |
//! | Receiver, feeder | `Want`, `Have` | It reads each piece under a lease, so a feeder can stop at any time. |
//! | Receiver | `Landed` | It has every piece. |
//! | Source | `Commit` | The source has not changed, and nobody needs this receiver as a relay. |
//! | Receiver | `Done` | It has published the version. |
//!
//! A receiver whose relay fails reads the rest from the source.

mod channel;
mod feed;
mod intake;
mod member;
mod pieces;
mod plans;
mod reception;
mod relay;
mod round;
mod share;
mod source;
mod subscription;
mod tree;
mod watch;

pub use round::Delivery;
pub use source::Broadcast;
pub use subscription::{Relaying, Subscription};
pub use watch::Progress;
