//! Passing regions over a link, so that the peer can map them.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::socket::{self, HangUpGuard, Label};
use super::window::{Backing, Import, Origin, SharedGate};
use super::{Grant, Window};
use crate::{Error, Memory, Result};
use ferrywire_gpu::{Export, Pins};
use ferrywire_sys::mapping::Mapping;
use ferrywire_sys::{Fd, owner};

/// The most received files to keep while their tickets have not arrived.
const MAX_EARLY: usize = 32;

/// More messages than a socket's buffer holds, so that only a flood reaches it.
const MAX_SKIPPED: usize = 4096;

/// How long a closing link waits for this process's copiers. Bounded, as the peer can write the count.
const PATIENCE: Duration = Duration::from_millis(500);

#[derive(Serialize, Deserialize)]
struct Ticket {
    label: Label,
    len: u64,
    writable: bool,
    source: Source,
}

#[derive(Serialize, Deserialize)]
enum Source {
    File,
    /// An IPC handle.
    Device(Vec<u8>),
    PartOfFile {
        offset: u64,
        file_len: u64,
    },
    /// A ticket for GPU memory that comes with a descriptor.
    DeviceFile(Vec<u8>),
    /// The address of GPU memory, for a peer in the same process.
    OwnDevice(u64),
}

pub struct Sharing {
    /// Apart from the doorbell, so that looking for a file never swallows a wake-up.
    files: Fd,
    hang_up: Arc<HangUpGuard>,
    shared: u128,
    early: VecDeque<(Label, Vec<Fd>)>,
    mapped: Vec<Weak<SharedGate>>,
}

impl Sharing {
    pub fn new(files: Fd, doorbell: Arc<Fd>) -> Self {
        let hang_up = Arc::new(HangUpGuard(doorbell));
        Self { files, hang_up, shared: 0, early: VecDeque::new(), mapped: Vec::new() }
    }

    /// `None` leaves the memory to the ring, which serves any.
    pub fn share(&mut self, memory: &Memory) -> Option<(Vec<u8>, Grant)> {
        self.try_share(memory).unwrap_or_else(|cause| {
            tracing::debug!(%cause, "a region is not shared, and goes through the ring");
            None
        })
    }

    fn try_share(&mut self, memory: &Memory) -> Result<Option<(Vec<u8>, Grant)>> {
        let exported;
        let (file, source) = match (&memory.segment, &memory.device) {
            (_, Some(_)) if self.is_same_process() => {
                (None, Source::OwnDevice(memory.address as u64))
            }
            // An IPC handle cannot be made read-only.
            (_, Some(device)) if memory.writable => match device.export()? {
                Some(Export { ticket, file: None }) => (None, Source::Device(ticket)),
                Some(Export { ticket, file: Some(file) }) => {
                    exported = file;
                    (Some(exported.as_fd()), Source::DeviceFile(ticket))
                }
                None => return Ok(None),
            },
            (Some(segment), None) if memory.writable <= segment.peers_may_write() => {
                let offset = (memory.address - segment.range().start) as u64;
                let source = match memory.len == segment.len {
                    true => Source::File,
                    false => Source::PartOfFile { offset, file_len: segment.len },
                };
                (Some(segment.file.as_fd()), source)
            }
            _ => return Ok(None),
        };
        let (gate, gate_file) = SharedGate::create()?;
        self.shared += 1;
        let label = self.shared.to_le_bytes();
        let ticket = Ticket { label, len: memory.len, writable: memory.writable, source };
        let ticket =
            postcard::to_stdvec(&ticket).map_err(|cause| Error::failed(cause.to_string()))?;
        let files: Vec<_> = [gate_file.as_fd()].into_iter().chain(file).collect();
        socket::send_files(&self.files, label, &files)
            .map_err(|cause| Error::os("cannot pass a descriptor", cause))?;
        Ok(Some((ticket, Grant { gate, socket: self.hang_up.0.clone() })))
    }

    pub fn map(&mut self, ticket: &[u8]) -> Result<Window> {
        let malformed = || Error::failed("the peer's ticket for shared memory is malformed");
        let Ticket { label, len, writable, source } =
            postcard::from_bytes(ticket).map_err(|_| malformed())?;
        let mut files = self.claim(label)?;
        let gate = Arc::new(SharedGate::adopt(files.first().ok_or_else(malformed)?)?);
        let adopt = |file: &Fd, file_len, offset: u64| -> Result<_> {
            let part = offset..offset.saturating_add(len);
            let (mapping, address) = Mapping::adopt_part(file, file_len, part, writable)?;
            Ok((address as usize, Backing::Host(mapping, Pins::default())))
        };
        let on_device = |origin| (0, Backing::Device(Import::new(origin).into()));
        let (address, backing) = match (source, files.drain(1..).next()) {
            (Source::Device(ticket), None) => on_device(Origin::Exported { ticket, file: None }),
            (Source::DeviceFile(ticket), file @ Some(_)) => {
                on_device(Origin::Exported { ticket, file })
            }
            // From any other process, this would be a way to reach this one's memory.
            (Source::OwnDevice(address), None) if self.is_same_process() => {
                on_device(Origin::OwnProcess { address: address as usize })
            }
            (Source::File, Some(file)) => adopt(&file, len, 0)?,
            (Source::PartOfFile { offset, file_len }, Some(file)) => {
                adopt(&file, file_len, offset)?
            }
            _ => return Err(malformed()),
        };
        if self.mapped.len() == self.mapped.capacity() {
            self.mapped.retain(|gate| gate.strong_count() > 0);
            self.mapped.reserve(self.mapped.len());
        }
        self.mapped.push(Arc::downgrade(&gate));
        Ok(Window { address, len, writable, backing, gate, is_kept: false.into() })
    }

    /// The kernel says who made the other end of the doorbell.
    fn is_same_process(&self) -> bool {
        owner::is_own_process(&self.hang_up.0)
    }

    /// The files that were sent ahead of a ticket.
    fn claim(&mut self, wanted: Label) -> Result<Vec<Fd>> {
        let index = self.early.iter().position(|(label, _)| *label == wanted);
        if let Some((_, files)) = index.and_then(|index| self.early.remove(index)) {
            return Ok(files);
        }
        for _ in 0..MAX_SKIPPED {
            let (label, files) = socket::receive_files(&self.files)
                .map_err(|cause| Error::os("the peer's shared memory did not arrive", cause))?;
            if label == wanted {
                return Ok(files);
            }
            if self.early.len() == MAX_EARLY {
                self.early.pop_front();
            }
            self.early.push_back((label, files));
        }
        Err(Error::failed("the peer's shared memory did not arrive"))
    }
}

impl Drop for Sharing {
    /// The peer takes a hang-up to mean that nobody here touches its memory, so that comes last.
    fn drop(&mut self) {
        if self.files.is_inherited() {
            return;
        }
        let gates: Vec<_> = self.mapped.iter().filter_map(Weak::upgrade).collect();
        gates.iter().for_each(|gate| gate.get().close());
        let deadline = Instant::now() + PATIENCE;
        for gate in gates {
            while !gate.get().is_empty() && Instant::now() < deadline {
                std::thread::sleep(Duration::from_micros(50));
            }
            if !gate.get().is_empty() {
                gate.hang_up.get_or_init(|| self.hang_up.clone());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Released engines send and expect these bytes, so they never change.
    #[test]
    fn every_ticket_keeps_its_bytes() {
        let pinned = |source: &Source| -> &[u8] {
            match source {
                // The first release reads these two as an `Option` of a handle.
                Source::File => &[0],
                Source::Device(_) => &[1, 2, 0xaa, 0xbb],
                Source::PartOfFile { .. } => &[2, 8, 0x80, 0x40],
                Source::DeviceFile(_) => &[3, 1, 0xcc],
                Source::OwnDevice(_) => &[4, 0x80, 0x20],
            }
        };
        let label = std::array::from_fn(|index| index as u8);
        for source in [
            Source::File,
            Source::Device(vec![0xaa, 0xbb]),
            Source::PartOfFile { offset: 8, file_len: 8192 },
            Source::DeviceFile(vec![0xcc]),
            Source::OwnDevice(4096),
        ] {
            let bytes = [&label[..], &[0x80, 0x20, 1], pinned(&source)].concat();
            let ticket = Ticket { label, len: 4096, writable: true, source };
            assert_eq!(postcard::to_stdvec(&ticket).unwrap(), bytes);
            let decoded: Ticket = postcard::from_bytes(&bytes).unwrap();
            assert_eq!(postcard::to_stdvec(&decoded).unwrap(), bytes);
        }
        assert!(postcard::from_bytes::<Source>(&[5, 0, 0, 0, 0]).is_err(), "one has no sample");
    }
}
