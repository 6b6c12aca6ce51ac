//! What the dialler sees of the rest of its session.

use std::time::Duration;

use crate::session::action::Actions;
use crate::session::ordered::Ordered;
use crate::session::rails::Rails;
use crate::session::timing::Timing;
use crate::session::transports::Transports;
use crate::wire::hello::Features;

pub struct Context<'a> {
    pub now: Duration,
    pub timing: Timing,
    pub peer: &'a str,
    pub features: Features,
    pub is_peer_silent: bool,
    pub rails: &'a mut Rails,
    pub transports: &'a mut Transports,
    pub ordered: &'a mut Ordered,
    pub actions: &'a mut Actions,
}
