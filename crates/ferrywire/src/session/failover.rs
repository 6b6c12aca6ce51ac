//! Failed rails.
//!
//! A failed rail is dropped, after which nothing on it touches this end's memory. Its chunks then
//! wait until the peer has acknowledged a fence, and so has dropped its end too: only then can none
//! of them land late.

use ferrywire_transport::ErrorKind as LinkError;

use super::action::{Action, Actions, Disposal};
use super::ids::RailIndex;
use super::ordered::{OnAnswer, Ordered};
use super::rails::{Chunk, Fault, RailState, Request};
use crate::wire::control::{Control, RailId};

#[derive(Default)]
pub struct Failover {
    /// Chunks of dropped rails that wait for the fence.
    unfenced: Vec<(RailId, Chunk)>,
    /// Rails from which frames are still being copied: how many, and the fence that waits for that.
    landing: Vec<(RailId, usize, Option<Control>)>,
    /// The first fault since every path last worked.
    pub first_fault: Option<String>,
    /// A fault is a failover only once the peer has acknowledged its fence.
    unreported: Vec<(RailId, String)>,
}

impl Failover {
    /// Has a rail dropped and fenced. Gives the chunk whose key the peer refused, if that was why.
    pub fn rail_failed(
        &mut self,
        (index, rail): (RailIndex, &RailState),
        fault: &Fault,
        peer: &str,
        ordered: &mut Ordered,
        actions: &mut Actions,
    ) -> Option<Chunk> {
        let id = rail.info.id;
        self.unfenced.extend(rail.chunks().map(|chunk| (id, chunk)));
        let report =
            format!("the {} rail {} failed: {}", rail.info.transport, rail.info.name, fault.cause);
        if rail.is_up && fault.blameless {
            tracing::debug!("peer {peer}: {report}");
        } else if rail.is_up {
            self.first_fault.get_or_insert_with(|| report.clone());
            self.unreported.push((id, report));
        }
        let parks = rail.is_up && rail.is_socket() && !fault.is_hang_up();
        actions.push_back(Action::DropRail(
            index,
            if parks { Disposal::Park } else { Disposal::Close },
        ));
        ordered.rail_lost(index);
        let fence = Control::Fence { rail: id, blameless: fault.blameless };
        match self.landing.iter_mut().find(|(rail, ..)| *rail == id) {
            Some((.., waiting)) => *waiting = Some(fence),
            None => ordered.tell_then(&fence, OnAnswer::Fenced(id)),
        }
        match fault.cause.kind() {
            LinkError::Refused { post } => rail.posts.get(post).and_then(Request::chunk),
            _ => None,
        }
    }

    pub fn copy_started(&mut self, rail: RailId) {
        match self.landing.iter_mut().find(|(id, ..)| *id == rail) {
            Some((_, count, _)) => *count += 1,
            None => self.landing.push((rail, 1, None)),
        }
    }

    pub fn copy_ended(&mut self, rail: RailId, ordered: &mut Ordered) {
        let was_last = |(id, count, _): &mut (RailId, usize, _)| {
            *count -= usize::from(*id == rail);
            *count == 0
        };
        for (.., fence) in self.landing.extract_if(.., was_last) {
            fence.inspect(|fence| ordered.tell_then(fence, OnAnswer::Fenced(rail)));
        }
    }

    #[inline]
    pub fn has_copies(&self) -> bool {
        !self.landing.is_empty()
    }

    /// Whether a fence would not hold yet.
    pub fn is_landing(&self, rail: RailId) -> bool {
        self.landing.iter().any(|(id, ..)| *id == rail)
    }

    /// The peer has dropped its end. Gives the chunks to send again, and the fault to report.
    pub fn fenced(&mut self, rail: RailId) -> (Vec<Chunk>, Option<String>) {
        let chunks = self.unfenced.extract_if(.., |(id, _)| *id == rail).map(|(_, chunk)| chunk);
        let chunks = chunks.collect();
        let report = self.unreported.extract_if(.., |(id, _)| *id == rail).last();
        (chunks, report.map(|(_, report)| report))
    }
}
