//! The protocol between two engines. It decides, and whoever drives it moves the bytes.
//!
//! A [`Session`] has no link, clock or lock, and touches no region's memory. Its methods are:
//!
//! - a caller's requests, such as `transfer` and `close`;
//! - `set_time` and `handle_*`, which tell it what has happened;
//! - `poll_*`, which give what is to be done.
//!
//! After any of the first two, the driver calls, in this order and until none gives anything:
//! `poll_action`, `drop_faulty_rails` if it `has_faults`, `poll_ordered` and `poll_chunk`. Only then
//! does it give the time, if the session `wants_stamp`, and publish outcomes with `drain_ended`.
//!
//! The files with an `impl Session` only connect the parts. The other files are those parts, and none
//! of them knows of the session.

#![forbid(unsafe_code)]

mod action;
mod additions;
mod answers;
mod buffers;
mod by_tag;
mod chunks;
mod claims;
mod control;
mod dialler;
mod ending;
mod events;
mod failover;
mod files;
mod flows;
mod frames;
mod grants;
mod health;
mod ids;
mod links;
mod liveness;
mod messages;
mod metrics;
mod operations;
mod ordered;
mod pace;
mod packing;
mod pause;
mod queries;
mod queue;
mod rails;
mod regions;
mod riders;
mod route;
mod scheduler;
mod selection;
mod sends;
mod state;
mod stopwatch;
mod submit;
#[cfg(test)]
mod tests;
mod timers;
mod timing;
mod transports;
mod turns;
mod wishes;
mod withdrawal;

pub(crate) use action::{Action, ClaimRequest, Disposal, FileRequest, Linking, MappedTransfer};
pub(crate) use additions::Addition;
pub(crate) use chunks::Started;
pub(crate) use dialler::DialPlan;
pub(crate) use frames::Step;
pub(crate) use ids::RailIndex;
pub(crate) use liveness::RailReport;
pub(crate) use operations::{Ended, FollowUp, Ticket};
pub(crate) use ordered::CREDIT_STEP;
pub(crate) use rails::{Chunk, Fault, MAX_WINDOW, RailInfo};
pub(crate) use route::{AtomicRoute, EAGER_BYTES, Facts, Route, atomic_route, route};
pub(crate) use scheduler::{Assignment, SMALL};
pub(crate) use state::{Config, Session};
pub(crate) use submit::{Part, Whole};
pub(crate) use timing::Timing;
pub(crate) use transports::Choice;
pub(crate) use turns::{TurnRequest, no_turn};
