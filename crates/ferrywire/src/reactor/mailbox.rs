//! How other threads reach the background thread.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex, RwLock};

use ferrywire_sys::Fd;
use ferrywire_sys::sync::{lock, read, write};
use rustix::event::{EventfdFlags, eventfd};

use super::Dial;
use crate::driver::Driver;
use crate::node::engine_closed;
use crate::{Error, Result};

#[derive(Default)]
pub(crate) struct Mail {
    /// Connections that have become hot.
    pub stirred: Vec<Arc<Driver>>,
    pub dials: Vec<Dial>,
}

pub(crate) struct Mailbox {
    /// `None` once the thread has stopped.
    mail: Mutex<Option<Mail>>,
    has_news: AtomicBool,
    is_sleeping: AtomicBool,
    is_stopping: AtomicBool,
    pub(super) bell: RwLock<Option<Fd>>,
}

impl Mailbox {
    /// A simulated engine has no thread, and so no bell.
    pub fn new(has_thread: bool) -> Result<Self> {
        let open = || Fd::open(|| Ok(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?));
        let bell = has_thread
            .then(open)
            .transpose()
            .map_err(|cause| Error::system("cannot make an event descriptor", cause))?;
        let [has_news, is_sleeping, is_stopping] = [false; 3].map(AtomicBool::new);
        Ok(Self {
            mail: Mutex::new(Some(Mail::default())),
            has_news,
            is_sleeping,
            is_stopping,
            bell: RwLock::new(bell),
        })
    }

    pub fn stir(&self, driver: Arc<Driver>) {
        if let Some(mail) = lock(&self.mail).as_mut() {
            mail.stirred.push(driver);
        }
        self.ring();
    }

    pub fn dial(&self, dial: Dial) {
        let mut mail = lock(&self.mail);
        match mail.as_mut() {
            Some(mail) => mail.dials.push(dial),
            None => {
                drop(mail);
                return dial.purpose.fail(engine_closed());
            }
        }
        drop(mail);
        self.ring();
    }

    /// Makes the thread look round once more. It costs a system call only if the thread sleeps.
    pub fn ring(&self) {
        self.has_news.store(true, SeqCst);
        if self.is_sleeping.load(SeqCst)
            && self.is_sleeping.swap(false, SeqCst)
            && let Some(bell) = read(&self.bell).as_ref()
        {
            // It fails only when the count is full, and then the thread wakes anyway.
            let _ = rustix::io::write(bell, &1u64.to_ne_bytes());
        }
    }

    pub fn stop(&self) {
        self.is_stopping.store(true, SeqCst);
        self.ring();
    }

    pub fn collect(&self) -> Option<Mail> {
        if !(self.has_news.load(Relaxed) && self.has_news.swap(false, SeqCst)) {
            return None;
        }
        lock(&self.mail).as_mut().map(std::mem::take)
    }

    /// Takes no more mail, and gives what is left.
    pub fn close(&self) -> Mail {
        write(&self.bell).take();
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

    pub(super) fn silence(&self) {
        if let Some(bell) = read(&self.bell).as_ref() {
            let _ = rustix::io::read(bell, &mut [0; 8]);
        }
    }
}
