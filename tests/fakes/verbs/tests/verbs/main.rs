//! The verbs providers, link by link: on a model of a NIC, and on Soft-RoCE.

mod atomics;
mod cost;
mod devices;
mod harness;
mod layout;
mod links;
mod model;
mod placement;
mod reliability;
mod soft_roce_in_vm;
mod unreliable;
