//! How other threads reach a worker.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, RwLock};

use ferrywire_sys::Fd;
use ferrywire_sys::sync::{lock, read, write};
use rustix::event::{EventfdFlags, eventfd};

use super::dial::Dial;

pub(crate) enum Mail<C> {
    /// The worker is to poll this connection.
    Hot(Arc<C>),
    /// The worker has been given some of this connection's rails.
    Help(Arc<C>),
    Dial(Dial<C>),
    /// The host's ports and interfaces have been read for this handshake.
    Surveyed(u64),
}

pub(crate) struct Mailbox<C> {
    /// `None` once the worker has stopped.
    mail: Mutex<Option<Vec<Mail<C>>>>,
    has_news: AtomicBool,
    is_sleeping: AtomicBool,
    is_stopping: AtomicBool,
    /// How many connections the worker holds or helps with, or is about to.
    pub load: AtomicUsize,
    /// `None` while the worker has no thread.
    pub(super) event: RwLock<Option<Fd>>,
}

impl<C> Mailbox<C> {
    pub fn new() -> Self {
        Self {
            mail: Mutex::new(Some(Vec::new())),
            has_news: AtomicBool::new(false),
            is_sleeping: AtomicBool::new(false),
            is_stopping: AtomicBool::new(false),
            load: AtomicUsize::new(0),
            event: RwLock::default(),
        }
    }

    pub fn open_event(&self) -> std::io::Result<()> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        *write(&self.event) = Some(Fd::open(|| Ok(eventfd(0, flags)?))?);
        Ok(())
    }

    pub fn close_event(&self) {
        write(&self.event).take();
    }

    /// Gives the mail back if the worker has stopped.
    pub fn send(&self, mail: Mail<C>) -> Option<Mail<C>> {
        match lock(&self.mail).as_mut() {
            Some(waiting) => waiting.push(mail),
            None => return Some(mail),
        }
        self.wake();
        None
    }

    /// Makes the worker look round once more. It costs a system call only if the worker sleeps.
    pub fn wake(&self) {
        self.has_news.store(true, SeqCst);
        if self.is_sleeping.load(SeqCst)
            && self.is_sleeping.swap(false, SeqCst)
            && let Some(event) = read(&self.event).as_ref()
        {
            // It fails only when the count is full, and then the worker wakes anyway.
            let _ = rustix::io::write(event, &1u64.to_ne_bytes());
        }
    }

    pub fn stop(&self) {
        self.is_stopping.store(true, SeqCst);
        self.wake();
    }

    pub fn collect(&self) -> Option<Vec<Mail<C>>> {
        if !(self.has_news.load(Relaxed) && self.has_news.swap(false, SeqCst)) {
            return None;
        }
        lock(&self.mail).as_mut().map(std::mem::take)
    }

    /// Takes no more mail, and gives what is left.
    pub fn close(&self) -> Vec<Mail<C>> {
        self.close_event();
        lock(&self.mail).take().unwrap_or_default()
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.is_stopping.load(SeqCst)
    }

    /// False if there is news, and so no time for sleep.
    pub(super) fn begin_sleep(&self) -> bool {
        self.is_sleeping.store(true, SeqCst);
        !self.has_news.load(SeqCst) && !self.is_stopping()
    }

    pub(super) fn end_sleep(&self) {
        self.is_sleeping.store(false, Relaxed);
    }

    pub(super) fn clear_event(&self) {
        if let Some(event) = read(&self.event).as_ref() {
            let _ = rustix::io::read(event, &mut [0; 8]);
        }
    }
}
