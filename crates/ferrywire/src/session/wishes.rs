//! Getting the rails and the registrations that transfers would be faster with.

use super::action::Action;
use super::selection::Wish;
use super::state::Session;
use crate::wire::control::{Control, WiderKey};
use crate::wire::frame::Violation;
use crate::wire::hello::Features;

impl Session {
    #[inline]
    pub(super) fn has_wishes(&self) -> bool {
        !self.scheduler.selector.wishes.is_empty() || self.flows.has_changed()
    }

    #[cold]
    pub(super) fn pursue_wishes(&mut self) {
        if let Some(count) = self.flows.take_change() {
            self.rails.drain_flows(self.flows.asked_for, count);
            self.ask_for_flows();
        }
        for wish in std::mem::take(&mut self.scheduler.selector.wishes) {
            match wish {
                Wish::Pair(here, there) => {
                    let made = self
                        .with_dialler(|dialler, context| dialler.want_pair(context, here, there));
                    made.unwrap_or_else(|| {
                        self.ask_dialler(&Control::AskPair { ports: (there, here) })
                    });
                }
                Wish::Extend(region, ports) => {
                    self.actions.push_back(Action::Extend(region, ports))
                }
                Wish::Widen(region) => self.ordered.tell(&Control::Widen { region }),
            }
        }
    }

    /// Flows are given up only once they are empty, so that nothing is sent twice.
    pub(super) fn ask_for_flows(&mut self) {
        let count = self.flows.wanted();
        if count == self.flows.asked_for
            || self.rails.iter().any(|it| it.is_draining && it.backlog > 0)
        {
            return;
        }
        self.flows.asked_for = count;
        let made = self.with_dialler(|dialler, context| dialler.want_flows(context, count));
        made.unwrap_or_else(|| self.ask_dialler(&Control::AskFlows { count }));
    }

    fn ask_dialler(&mut self, request: &Control) {
        if self.features.has(Features::RAIL_REQUESTS) {
            self.ordered.tell(request);
        }
    }

    pub fn handle_extended(&mut self, region: u64) {
        self.scheduler.selector.extended(region);
    }

    pub(super) fn widening_asked(&mut self, region: u64) {
        match self.regions.served(region) {
            Some(region) => self.actions.push_back(Action::Widen(region.clone())),
            None => self.handle_widened(region, None),
        }
    }

    pub fn handle_widened(&mut self, region: u64, key: Option<WiderKey>) {
        self.ordered.tell(&Control::Widened { region, key });
    }

    pub(super) fn wider_key_arrived(
        &mut self,
        region: u64,
        key: Option<WiderKey>,
    ) -> Result<(), Violation> {
        if !self.scheduler.selector.widened(region) {
            return Err("a key that was not asked for");
        }
        self.regions.widened(region, key)
    }
}
