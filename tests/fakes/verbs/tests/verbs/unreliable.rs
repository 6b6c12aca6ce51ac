//! UC links on a model that loses and repeats their messages.

use ferrywire_transport::Options;
use ferrywire_transport::verbs::sys;
use ferrywire_transport::verbs::uc::Header;

use crate::harness::*;
use crate::model::{Lab, Traits};

fn header(message: &[u8]) -> Header {
    Header::decode(message.first_chunk().unwrap())
}

#[test]
fn the_stream_survives_loss_and_repeats() {
    let lab = Lab::pair(Traits::default());
    let mut random = Random(1);
    lab.fabric().impairment =
        Some(Box::new(move |_| if random.percent(10) { 0 } else { random.size(3) }));
    lab.ends("uc", &Options::default()).exchange([3_000_000, 1_000_000], 1);
}

#[test]
fn a_resent_payload_reaches_its_destination_whole_beyond_64_kib() {
    let lab = Lab::pair(Traits::default());
    // Every message is lost the first time, whichever end sends it.
    let mut seen = std::collections::HashSet::new();
    lab.fabric().impairment = Some(Box::new(move |message| {
        let Header { link, sequence, .. } = header(message);
        usize::from(sequence.is_none() || !seen.insert((link, sequence)))
    }));
    lab.ends("uc", &Options::default()).exchange([65_536, 65_537], 2);
}

#[test]
fn lost_acknowledgements_repeat_nothing() {
    let lab = Lab::pair(Traits::default());
    let mut random = Random(3);
    lab.fabric().impairment = Some(Box::new(move |message| {
        usize::from(header(message).sequence.is_some() || random.percent(30))
    }));
    lab.ends("uc", &Options::default()).exchange([1_000_000, 0], 3);
}

#[test]
fn messages_are_a_few_packets_and_no_memory_has_remote_rights() {
    let lab = Lab::pair(Traits { mtu: 3, ..Traits::default() });
    let mut ends = lab.ends("uc", &Options::default());
    let bytes = [0; 64];
    assert!(ends.far_side.register(&memory(bytes.as_ptr(), 64)).unwrap().is_none());
    ends.exchange([1_000_000, 0], 4);
    let fabric = lab.fabric();
    assert_eq!(fabric.counts.longest, 4 * 1024);
    let mut regions = fabric.nics.iter().flat_map(|nic| nic.regions.iter().flatten());
    assert!(regions.all(|region| region.access == sys::ACCESS_LOCAL_WRITE));
}

#[test]
fn messages_stay_single_packets_on_a_lossy_path() {
    let lab = Lab::pair(Traits::default());
    let mut random = Random(5);
    lab.fabric().impairment = Some(Box::new(move |_| usize::from(random.percent(85))));
    lab.ends("uc", &Options::default()).exchange([1_000_000, 0], 5);
    assert_eq!(lab.fabric().counts.longest, 4096);
}

#[test]
fn a_buffer_is_not_rewritten_while_the_nic_may_still_read_it() {
    let lab = Lab::pair(Traits::default());
    let mut ends = lab.ends("uc", &Options::default());
    lab.fabric().paused = true;
    // SAFETY: there is no body.
    assert_eq!(unsafe { ends.near.send(&[1; 3000], &[]) }.unwrap(), 3000);
    while lab.fabric().counts.requests < 3 {
        doze(&mut [(&mut *ends.near, false)]);
    }
    let (serials, arrived) = std::sync::mpsc::channel();
    lab.fabric().impairment =
        Some(Box::new(move |message| serials.send(header(message).serial).map_or(1, |()| 1)));
    lab.fabric().resume();
    let serials: Vec<_> = arrived.try_iter().collect();
    assert!(
        serials.len() >= 3 && serials.windows(2).all(|pair| pair[1] == pair[0].wrapping_add(1))
    );
}
