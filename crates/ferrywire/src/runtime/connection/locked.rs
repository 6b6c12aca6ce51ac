//! The guard on a connection's session, and on the rail that its thread is working with.

use std::sync::{Arc, MutexGuard};
use std::task::Waker;

use super::duty::Helper;
use super::slots::{RailGuard, Slots};
use super::state::{Connection, Core, Input};
use crate::copier::{self, Job, Order, Outcome};
use crate::memory::RegionCore;
use crate::rail::Rail;
use crate::session::RailIndex;

/// What a turn or a call found.
#[derive(Clone, Copy, Default)]
pub struct Found {
    /// Anything moved, heartbeats included.
    pub activity: bool,
    /// It was something that a caller is waiting for, or is likely to follow up.
    pub work: bool,
    /// A payload is partly sent or received.
    pub is_mid_frame: bool,
    /// A rail was left to the thread that had it.
    pub is_contended: bool,
    /// A frame has not left yet.
    pub has_unsent: bool,
    /// The worker that took the turn, if it only helps with some rails.
    pub helper: Option<Helper>,
}

pub struct Locked<'a> {
    pub connection: &'a Arc<Connection>,
    pub core: MutexGuard<'a, Core>,
    pub rails: RailAccess<'a>,
    pub found: &'a mut Found,
    /// Boxed, as there is seldom any.
    pub deferred: Option<Box<Deferred>>,
}

/// What is done once the locks are released.
#[derive(Default)]
pub struct Deferred {
    pub tasks: Vec<Box<dyn FnOnce()>>,
    pub wakers: Vec<Waker>,
}

impl Locked<'_> {
    #[inline]
    pub fn note_work(&mut self) {
        self.found.activity = true;
        self.found.work = true;
    }

    pub fn defer(&mut self, task: impl FnOnce() + 'static) {
        self.deferred.get_or_insert_default().tasks.push(Box::new(task));
    }

    #[inline]
    pub fn wake_later(&mut self, wakers: Vec<Waker>) {
        if !wakers.is_empty() {
            self.deferred.get_or_insert_default().wakers.extend(wakers);
        }
    }

    /// A job for the copier, whose outcome comes back as `input`.
    ///
    /// # Safety
    /// As for [`Order::new`].
    pub unsafe fn order(
        &self,
        queue: fn(u64) -> copier::Queue,
        region: Option<Arc<RegionCore>>,
        job: Job,
        input: impl FnOnce(Outcome) -> Input + Send + 'static,
    ) -> Order {
        let connection = self.connection.clone();
        let queue = queue(connection.serial);
        let done = move |outcome| connection.post(input(outcome));
        // SAFETY: the caller's contract.
        unsafe { Order::new(queue, region, job, done) }
    }

    /// The jobs of one guard start together.
    pub fn start_job(&mut self, order: Order) {
        self.core.copies += 1;
        self.core.orders.push(order);
    }
}

/// One rail stays locked, to be flushed after the session is released. Others are locked in passing.
pub struct RailAccess<'a> {
    slots: &'a Slots,
    pub held: Option<(RailIndex, RailGuard<'a>)>,
    /// The others, which may have something to flush too.
    pub touched: Vec<RailIndex>,
}

impl<'a> RailAccess<'a> {
    #[inline]
    pub fn new(slots: &'a Slots, held: Option<(RailIndex, RailGuard<'a>)>) -> Self {
        Self { slots, held, touched: Vec::new() }
    }

    #[inline]
    fn holds(&self, index: RailIndex) -> bool {
        self.held.as_ref().is_some_and(|(held, _)| *held == index)
    }

    /// Makes this the rail that stays locked. Not while a frame of another is being handled.
    #[inline(always)]
    pub fn hold(&mut self, index: RailIndex) -> Option<&mut Rail> {
        if !self.holds(index) {
            self.lock(index);
        }
        self.held.as_mut()?.1.as_deref_mut()
    }

    #[inline(never)]
    fn lock(&mut self, index: RailIndex) {
        self.switch_to(index, self.slots.get(index).lock());
    }

    /// As [`Self::hold`], unless another thread has the rail.
    pub fn try_hold(&mut self, index: RailIndex) -> Option<&mut Rail> {
        if !self.holds(index) {
            self.switch_to(index, self.slots.get(index).try_lock()?);
        }
        self.held.as_mut()?.1.as_deref_mut()
    }

    #[inline]
    fn switch_to(&mut self, index: RailIndex, guard: RailGuard<'a>) {
        self.slots.get(index).set_polled(true);
        if let Some((other, _)) = self.held.replace((index, guard)) {
            self.touch(other);
        }
    }

    fn touch(&mut self, index: RailIndex) {
        if !self.touched.contains(&index) {
            self.touched.push(index);
        }
    }

    /// Calls `action` on a rail that may be given something to send.
    #[inline]
    pub fn with<T>(&mut self, index: RailIndex, action: impl FnOnce(&mut Rail) -> T) -> Option<T> {
        if !self.holds(index) {
            self.slots.get(index).set_polled(true);
            self.touch(index);
        }
        self.visit(index, |rail| rail.as_deref_mut().map(action))
    }

    /// Calls `action` on a slot, and sends nothing.
    #[inline]
    pub fn visit<T>(
        &mut self,
        index: RailIndex,
        action: impl FnOnce(&mut Option<Box<Rail>>) -> T,
    ) -> T {
        match &mut self.held {
            Some((held, rail)) if *held == index => action(rail),
            _ => action(&mut self.slots.get(index).lock()),
        }
    }

    pub fn visit_all(&mut self, mut action: impl FnMut(RailIndex, &mut Rail)) {
        for index in self.slots.indices() {
            self.visit(index, |rail| rail.iter_mut().for_each(|rail| action(index, rail)));
        }
    }
}
