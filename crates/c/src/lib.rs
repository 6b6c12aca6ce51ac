//! The C library. Internal to ferrywire: its interface is `ferrywire.h`, which cbindgen makes from
//! these modules, in their order.
//!
//! Pointers are null, or valid as that header says. This is the contract of every function here.

// The names are those of the header.
#![allow(non_camel_case_types)]

mod errors;

mod engine;

mod regions;

mod peers;

mod transfers;

mod notifications;

mod leases;

mod queue;

mod logging;

mod arguments;
