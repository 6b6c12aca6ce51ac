//! A provider's thread. It watches the devices and does their [chores](super::chores).

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::chores::Chores;
use super::device::Device;
use crate::{Error, Result};

/// How often the ports are asked for their state, as some drivers raise no event.
const SURVEY_INTERVAL: Duration = Duration::from_secs(1);

/// Dropping it ends the thread, with no chore left undone.
pub(super) struct Keeper {
    chores: Arc<Chores>,
    thread: Option<JoinHandle<()>>,
}

impl Keeper {
    pub fn start(devices: Vec<Arc<Device>>) -> Result<Self> {
        let chores = Arc::new(Chores::new()?);
        let mut this = Self { chores: chores.clone(), thread: None };
        devices.iter().for_each(|device| device.helper.connect(&chores));
        let thread = thread::Builder::new().name("ferrywire-verbs".into());
        let thread = thread.spawn(move || keep(devices, &chores));
        this.thread = Some(thread.map_err(|cause| Error::os("starting a thread", cause))?);
        Ok(this)
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.chores.bell.is_inherited() {
            // The thread is the parent's.
            return std::mem::forget(thread);
        }
        self.chores.close();
        // A panic there has been reported already.
        let _ = thread.map(JoinHandle::join);
    }
}

fn keep(mut devices: Vec<Arc<Device>>, chores: &Chores) {
    ferrywire_sys::block_signals();
    let mut next_survey = Instant::now() + SURVEY_INTERVAL;
    while chores.serve() {
        let news = wait(&devices, chores, next_survey);
        let is_due = Instant::now() >= next_survey;
        for (device, news) in devices.iter().zip(news) {
            if news.intersects(PollFlags::ERR | PollFlags::HUP | PollFlags::NVAL) {
                device.mark_broken();
            } else if is_due || !news.is_empty() {
                device.survey();
            }
        }
        // The descriptor of a device that has gone is ready for ever.
        devices.retain(|device| !device.is_broken());
        if is_due {
            next_survey = Instant::now() + SURVEY_INTERVAL;
        }
    }
}

/// Sleeps until there is an event or a chore, and gives the state of each device's descriptor.
fn wait(devices: &[Arc<Device>], chores: &Chores, until: Instant) -> Vec<PollFlags> {
    let events = |device| PollFd::from_borrowed_fd(Device::events(device), PollFlags::IN);
    let mut watched: Vec<_> = devices.iter().map(|device| events(device)).collect();
    watched.push(PollFd::new(&chores.bell, PollFlags::IN));
    let limit = Timespec::try_from(until.saturating_duration_since(Instant::now()));
    // An interruption is one more early wake-up.
    let _ = poll(&mut watched, Some(&limit.unwrap_or_default()));
    watched.iter().map(PollFd::revents).collect()
}
