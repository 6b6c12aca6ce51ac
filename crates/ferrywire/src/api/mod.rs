//! What programs and front ends use.

mod broadcast;
mod connecting;
mod drain;
mod engine;
mod events;
mod fence;
mod files;
mod lease;
mod lease_id;
mod lookup;
mod messages;
mod notification;
mod one_sided;
mod pages;
mod peer;
mod plan;
mod queue;
mod region;
mod register;
mod remote;
#[doc(hidden)]
pub mod simulation;
mod streams;
mod tensors;
mod then;
mod transfer;

pub use broadcast::{Broadcast, Delivery, Progress, Relaying, Subscription};
pub use connecting::{ConnectOptions, Connecting};
pub use engine::Engine;
pub use events::{Event, Events};
pub use files::{FileOptions, FilePlan};
pub use lease::Lease;
pub use lease_id::LeaseId;
pub use lookup::{Listing, Lookup};
pub use notification::Notification;
pub use pages::{PageArray, PagePart, Pages, PagesLookup, RemotePages};
pub use peer::Peer;
pub use plan::Plan;
pub use queue::CompletionQueue;
pub use region::{Access, Region};
#[doc(hidden)]
pub use register::inspect_host_memory;
pub use register::{RawMemory, Registered};
pub use remote::RemoteRegion;
pub use tensors::{RemoteTensors, Shard, Tensor, Tensors, Update};
pub use then::Then;
pub use transfer::Transfer;
