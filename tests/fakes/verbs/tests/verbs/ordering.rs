//! A message that follows a write arrives only once that write is in memory.

use ferrywire_transport::Direction::Write;
use ferrywire_transport::{Block, Link, Options, Position, RemoteKey, Slices, Vendor};

use crate::gpu::{Gpu, LEN, gpu, on_gpu};
use crate::harness::*;
use crate::model::{Lab, Traits};

const PART: usize = 1000;

fn write_part(ends: &mut Ends, source: &Buffer, key: &RemoteKey, part: usize) -> bool {
    let blocks = [Block::new((part * PART) as u64, (part * PART) as u64, PART as u64)];
    ends.start(source.post(Write, key), &mut Slices::new(&blocks, Position::default(), u64::MAX))
}

fn send(link: &mut dyn Link) -> bool {
    // SAFETY: there is no body.
    unsafe { link.send(b"!", &[]) }.unwrap() == 1
}

fn arrivals(link: &mut dyn Link) -> usize {
    link.poll().unwrap();
    // SAFETY: there is no body.
    unsafe { link.receive(&[], &mut [0; 64]) }.unwrap()
}

/// Writes each part with a message behind it, while the NIC runs in fits and starts.
fn each_message_finds_its_part(lab: &Lab, ends: &mut Ends, key: &RemoteKey, landed: &[u8]) {
    assert!(ends.near.stream_follows_writes());
    let source = Buffer::new(&ends.near_side, pattern(LEN, 1));
    let mut random = Random(3);
    let (mut written, mut sent, mut heard) = (0, 0, 0);
    lab.fabric().paused = true;
    while heard < LEN / PART {
        match random.below(8) {
            0 => {
                lab.fabric().resume();
                lab.fabric().paused = true;
                heard += arrivals(&mut *ends.far);
                assert!(landed[..heard * PART] == source.bytes[..heard * PART]);
            }
            1 => drop(ends.near.poll().unwrap()),
            2..5 if written < LEN / PART => {
                written += usize::from(write_part(ends, &source, key, written));
            }
            _ => sent += usize::from(sent < written && send(&mut *ends.near)),
        }
    }
    assert_eq!(lab.fabric().overtakings, 0);
}

#[test]
fn a_message_follows_relaxed_writes_to_the_host_with_no_fence() {
    let lab = Lab::pair(Traits::default());
    let mut ends = lab.ends("rc", &Options::default());
    let target = Buffer::new(&ends.far_side, vec![0; LEN]);
    let key = ends.key(&target);
    each_message_finds_its_part(&lab, &mut ends, &key, &target.bytes);
    assert_eq!(lab.fabric().counts.fenced, 0);
}

#[test]
fn a_message_waits_for_the_flush_of_writes_to_a_gpu() {
    for (vendor, depth, is_first_release) in [
        (Vendor::Nvidia, 512, false),
        (Vendor::Nvidia, 512, true),
        (Vendor::Nvidia, 4, false),
        (Vendor::Amd, 512, false),
        (Vendor::Amd, 4, false),
    ] {
        let lab = Lab::pair(Traits::default());
        let mut ends = lab.ends("rc", &Options { queue_depth: Some(depth), ..Options::default() });
        let memory = Gpu { vendor, pool: Some(0), ..gpu(true) };
        let (target, start) = on_gpu(&lab, &ends.far_side, memory).unwrap();
        let mut key = target.registration.key();
        if is_first_release {
            key = postcard::to_stdvec(&postcard::from_bytes::<FirstKey>(&key).unwrap()).unwrap();
        }
        let key = ends.near.import_key(&key).unwrap();
        each_message_finds_its_part(&lab, &mut ends, &key, &target.bytes[start..]);
    }
}

#[test]
fn a_message_behind_a_refused_write_never_arrives() {
    let lab = Lab::pair(Traits::default());
    let mut ends = lab.ends("rc", &Options::default());
    let [source, target] =
        [&ends.near_side, &ends.far_side].map(|side| Buffer::new(side, vec![0; PART]));
    let key = ends.key(&target);
    drop(target);
    lab.fabric().paused = true;
    assert!(write_part(&mut ends, &source, &key, 0) && send(&mut *ends.near));
    lab.fabric().resume();
    failure_of(&mut *ends.far);
    // SAFETY: there is no body.
    assert_eq!(unsafe { ends.far.receive(&[], &mut [0; 64]) }.unwrap(), 0);
}

#[test]
#[ignore = "needs the RDMA virtual machine"]
fn the_kernel_takes_a_fenced_message_behind_a_flush_in_vm() {
    let mut ends = SoftRoce.ends("rc", &Options::default());
    let source = Buffer::new(&ends.near_side, pattern(LEN, 1));
    let target = Buffer::new(&ends.far_side, vec![0; LEN]);
    // The first release's key does not say that memory which needs a flush is the host's.
    let mut key: FirstKey = postcard::from_bytes(&target.registration.key()).unwrap();
    key[0].1 = true;
    let key = ends.near.import_key(&postcard::to_stdvec(&key).unwrap()).unwrap();
    for part in 0..8 {
        assert!(write_part(&mut ends, &source, &key, part) && send(&mut *ends.near));
        while arrivals(&mut *ends.far) == 0 {
            ends.near.poll().unwrap();
            doze(&mut [(&mut *ends.near, false), (&mut *ends.far, false)]);
        }
        let end = (part + 1) * PART;
        assert!(target.bytes[..end] == source.bytes[..end]);
    }
}
