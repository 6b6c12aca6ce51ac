//! Which version a set of tensors holds, as updates and transfers change it.

use crate::wire::control::Delivery;

pub struct Contents {
    /// `None` if they may be a mixture.
    version: Option<u64>,
    /// The last that it has held.
    latest: u64,
    /// What the transfers have brought that overlapped in time with those still running.
    landed: Option<Landed>,
}

struct Landed {
    /// `None` unless all have succeeded, with one version.
    version: Option<u64>,
    is_whole: bool,
}

impl Contents {
    pub fn new() -> Self {
        Self { version: Some(0), latest: 0, landed: None }
    }

    pub fn version(&self) -> Option<u64> {
        self.version
    }

    pub fn next_version(&self) -> u64 {
        self.latest.wrapping_add(1)
    }

    /// The program says what they are now.
    pub fn set(&mut self, version: Option<u64>) {
        *self = Self { version, latest: version.unwrap_or(self.latest), landed: None };
    }

    /// A transfer into them has ended. It brought `None` if it failed after it had begun.
    pub fn land(&mut self, delivery: Option<Delivery>) {
        let version = delivery.map(|it| it.version);
        let landed = self.landed.get_or_insert(Landed { version, is_whole: false });
        landed.version.take_if(|known| Some(*known) != version);
        landed.is_whole |= delivery.is_some_and(|it| it.is_whole);
    }

    /// No transfer into them is running.
    pub fn settle(&mut self) {
        if let Some(Landed { version, is_whole }) = self.landed.take() {
            self.set(version.filter(|_| is_whole || version == self.version));
        }
    }
}
