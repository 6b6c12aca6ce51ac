//! Turning what the parts have left to be done into actions.

use super::action::Action;
use super::operations::{Event, FollowUp};
use super::ordered::OnAnswer;
use super::state::Session;
use crate::wire::control::Control;

impl Session {
    /// Whether [`Self::poll_action`] may give anything.
    #[inline]
    pub fn has_actions(&self) -> bool {
        !self.actions.is_empty()
            || !self.operations.events.is_empty()
            || self.additions.is_due
            || self.has_wishes()
            || self.dialler.as_ref().is_some_and(|dialler| dialler.is_due)
    }

    /// Actions come in order, and each is to be done before the next is asked for.
    pub fn poll_action(&mut self) -> Option<Action> {
        while let Some(event) = self.operations.events.pop_front() {
            self.operation_event(event);
        }
        if self.has_wishes() {
            self.pursue_wishes();
        }
        if self.actions.is_empty() && self.dialler.as_ref().is_some_and(|dialler| dialler.is_due) {
            self.with_dialler(|dialler, context| dialler.run(context));
        }
        if self.actions.is_empty() && self.additions.is_due {
            let Self { additions, operations, rails, peer, timing, .. } = self;
            let (rail, addition) = additions.next(operations, rails, peer, timing.timeout)?;
            return Some(Action::FetchAdd(rail, addition));
        }
        self.actions.pop_front()
    }

    fn operation_event(&mut self, event: Event) {
        match event {
            Event::FollowUp(operation, FollowUp::Signal { remote, offset, atomic })
                if remote.is_mapped() =>
            {
                self.actions.push_back(Action::Signal { operation, remote, offset, atomic });
            }
            Event::FollowUp(id, follow_up) => self.handle_signalled(id, Some(follow_up)),
            Event::Posted(id, rail) => self.send_rider(id, rail),
            Event::Settle(id, claim) => self.settle_claim(id, claim),
            Event::Unqueue(class, key) => self.ordered.withdraw(class, key),
            Event::Unpost { tag, key } => {
                self.messages.posted.remove(tag, key);
            }
            Event::Retract(send) => self.ordered.tell(&Control::Retract { send }),
            Event::StopCopy(id, why) => {
                self.stop_file_steps(id, &why);
                self.actions.push_back(Action::StopCopy(id, why));
            }
            Event::SendEnded { region } => {
                if self.regions.served(region).is_some_and(|region| !region.is_published) {
                    self.regions.stop_serving(region, &mut self.ordered, &mut self.actions);
                }
            }
            Event::FetchEnded { send, received } => {
                let on_answer = if received { OnAnswer::Received(send) } else { OnAnswer::Nothing };
                self.ordered.tell_then(&Control::Finish { send, received }, on_answer);
            }
        }
    }
}
