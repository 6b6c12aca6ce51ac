//! The verbs providers, link by link: on a model of a NIC, and on Soft-RoCE.

mod atomics;
mod cost;
mod devices;
mod gpu;
mod harness;
mod lanes;
mod layout;
mod links;
mod model;
mod ordering;
mod placement;
mod registering;
mod reliability;
mod slow_calls;
mod soft_roce_in_vm;
mod unreliable;
mod vendors;
