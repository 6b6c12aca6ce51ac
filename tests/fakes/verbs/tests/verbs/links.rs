//! What a link does on any device. Each case runs on the model and on Soft-RoCE.

use std::time::Duration;

use ferrywire_transport::Direction::{Read, Write};
use ferrywire_transport::{
    Block, ErrorKind, Local, Memory, Options, Position, Post, Sleep, Slices, Span,
};

use crate::harness::*;

macro_rules! on_both {
    ($($case:ident),* $(,)?) => {
        mod on_model {
            use crate::model::{Lab, Traits};
            $(#[test] fn $case() { super::$case(&Lab::pair(Traits::default())) })*
        }
        mod in_vm {
            $(
                #[test]
                #[ignore = "needs the RDMA virtual machine"]
                fn $case() { super::$case(&crate::harness::SoftRoce) }
            )*
        }
    };
}

on_both! {
    scattered_blocks_arrive_both_ways,
    blocks_split_at_the_message_limit_and_at_both_sides_seams,
    a_small_write_needs_no_registration,
    the_stream_carries_both_ways_at_once,
    a_stream_that_is_not_read_pushes_back,
    an_arrival_wakes_a_sleeping_link,
    links_without_receives_still_write_and_probe,
    a_stale_key_is_refused_at_its_own_post,
    a_read_only_region_can_only_be_read,
    overlapping_regions_close_separately,
    a_dropped_link_lets_nothing_more_in,
    an_unreliable_link_carries_a_stream,
}

/// Writes seeded blocks, checks each, then reads them back into fresh memory.
pub fn round_trip(ends: &mut Ends, len: usize, longest: usize, seed: u64) {
    let blocks = crate::harness::scattered(&mut Random(seed), len, longest);
    let source = Buffer::new(&ends.near_side, pattern(len, seed));
    let [target, back] =
        [&ends.far_side, &ends.near_side].map(|side| Buffer::new(side, vec![0; len]));
    ends.transfer(Write, &source, &target, &blocks).unwrap();
    for block in &blocks {
        let part = |bytes: &[u8], at| bytes[at as usize..][..block.len as usize].to_vec();
        assert!(part(&source.bytes, block.local) == part(&target.bytes, block.remote), "{block:?}");
    }
    ends.transfer(Read, &back, &target, &blocks).unwrap();
    assert!(back.bytes == source.bytes, "seed {seed}");
}

fn scattered_blocks_arrive_both_ways(site: &dyn Site) {
    let mut ends = site.ends("rc", &Options::default());
    round_trip(&mut ends, 1 << 20, 100_000, 1);
    round_trip(&mut ends, 1, 1, 2);
}

fn blocks_split_at_the_message_limit_and_at_both_sides_seams(site: &dyn Site) {
    let limited = |max_message, max_registration| Options {
        max_message: Some(max_message),
        max_registration: Some(max_registration),
        queue_depth: Some(16),
        ..Options::default()
    };
    let near = site.provider("rc", 0, &limited(5000, 20_000));
    let mut ends = Ends::new(near, site.provider("rc", 1, &limited(9000, 8192)), 0);
    round_trip(&mut ends, 200_001, 30_000, 3);
}

fn a_small_write_needs_no_registration(site: &dyn Site) {
    let mut ends = site.ends("rc", &Options::default());
    let bytes = pattern(ends.near.capabilities().inline, 4);
    assert!(bytes.len() >= 64);
    let target = Buffer::new(&ends.far_side, vec![0; 1000]);
    let key = ends.key(&target);
    let rest = bytes.len() - 8;
    let post = Post { direction: Write, local: Local::Inline(&bytes), remote: &key };
    ends.run(post, &[Block::new(0, 900, 8), Block::new(8, 1, rest as u64)]).unwrap();
    assert_eq!((&target.bytes[900..908], &target.bytes[1..][..rest]), bytes.split_at(8));
    assert_eq!(target.bytes.iter().filter(|&&byte| byte != 0).count(), bytes.len());
}

fn the_stream_carries_both_ways_at_once(site: &dyn Site) {
    site.ends("rc", &Options::default()).exchange([700_000, 500_000], 5);
}

fn a_stream_that_is_not_read_pushes_back(site: &dyn Site) {
    for name in ["rc", "uc"] {
        let mut ends = site.ends(name, &Options::default());
        let mut taken = 0;
        for _ in 0..300 {
            // SAFETY: there is no body.
            taken += unsafe { ends.near.send(&[taken as u8], &[]) }.unwrap();
            ends.near.poll().and(ends.far.poll()).unwrap();
        }
        assert!((1..=128).contains(&taken), "{name} took {taken}");
        let mut got: Vec<u8> = Vec::new();
        while got.len() < taken {
            doze(&mut [(&mut *ends.near, false), (&mut *ends.far, false)]);
            let mut spill = [0; 7];
            // SAFETY: there is no body.
            let count = unsafe { ends.far.receive(&[], &mut spill) }.unwrap();
            got.extend(&spill[..count]);
        }
        assert!(got.into_iter().eq(0..taken as u8));
        ends.exchange([50_000, 0], 6);
    }
}

fn an_arrival_wakes_a_sleeping_link(site: &dyn Site) {
    let mut ends = site.ends("rc", &Options::default());
    let mut sleep = Sleep::default();
    ends.far.prepare_sleep(false, &mut sleep).unwrap();
    assert_eq!(sleep.limit, None);
    // The sleeper asks once. Other threads use the link meanwhile, and must leave it wakeable.
    for _ in 0..3 {
        assert!(!wait(&sleep, Duration::from_millis(5)));
        let mut body = *b"body";
        let mut spill = [0; 64];
        let spans = [Span { address: body.as_mut_ptr(), len: 4 }];
        // SAFETY: the span is `body`.
        unsafe {
            assert_eq!(ends.near.send(b"head", &spans).unwrap(), 8);
            assert!(wait(&sleep, PATIENCE));
            ends.far.check().and(ends.far.poll()).unwrap();
            assert_eq!(ends.far.receive(&[], &mut spill).unwrap(), 4, "the body is not spilled");
            assert_eq!(
                ends.far.receive(&[], &mut spill[4..]).unwrap(),
                4,
                "unless nothing else waits"
            );
        }
        assert_eq!(&spill[..8], b"headbody");
    }
}

fn links_without_receives_still_write_and_probe(site: &dyn Site) {
    let quiet = site.provider("rc", 0, &Options { notifications: false, ..Options::default() });
    let usual = [0, 1].map(|side| site.provider("rc", side, &Options::default()));
    for (near, far, lane) in
        [(&quiet, &usual[1], 0), (&usual[1], &quiet, 0), (&usual[0], &usual[1], 1)]
    {
        let mut ends = Ends::new(near.clone(), far.clone(), lane);
        assert!(!ends.near.capabilities().stream && !ends.far.capabilities().stream);
        for link in [&mut ends.near, &mut ends.far] {
            assert!(link.probe().unwrap());
            while link.poll().unwrap() == 0 {
                doze(&mut [(&mut **link, false)]);
            }
        }
        round_trip(&mut ends, 20_000, 5000, 7);
    }
}

fn a_stale_key_is_refused_at_its_own_post(site: &dyn Site) {
    let mut ends = site.ends("rc", &Options::default());
    let source = Buffer::new(&ends.near_side, pattern(4096, 8));
    let [open, closed] = [(); 2].map(|()| Buffer::new(&ends.far_side, vec![0; 4096]));
    let keys = [ends.key(&open), ends.key(&closed)];
    // The same memory again: on the model under the very same key.
    let Buffer { registration, bytes } = closed;
    drop(registration);
    let reopened = Buffer::new(&ends.far_side, bytes);

    let blocks = whole(4096);
    for key in [0, 0, 1, 0].map(|index| &keys[index]) {
        assert!(
            ends.start(
                source.post(Write, key),
                &mut Slices::new(&blocks, Position::default(), 4096)
            )
        );
    }
    let mut reported = 0;
    let error = loop {
        match ends.near.poll() {
            Ok(0) => doze(&mut [(&mut *ends.near, false)]),
            Ok(count) => reported += count,
            Err(error) => break error,
        }
    };
    assert_eq!(error.kind(), ErrorKind::Refused { post: 2 - reported }, "{error}");
    assert_mentions(&error, &["refused access"]);
    assert!(open.bytes == source.bytes && reopened.bytes == [0; 4096]);

    ends.again(0).transfer(Write, &source, &reopened, &blocks).unwrap();
    assert!(reopened.bytes == source.bytes);
}

fn a_read_only_region_can_only_be_read(site: &dyn Site) {
    static CONSTANT: [u8; 5000] = [7; 5000];
    let mut ends = site.ends("rc", &Options::default());
    let local = Buffer::new(&ends.near_side, vec![1; 5000]);
    let constant =
        Memory { writable: false, locally_writable: false, ..memory(CONSTANT.as_ptr(), 5000) };
    let mut remote = Buffer::new(&ends.far_side, vec![0; 5000]);
    let guarded = Memory { writable: false, ..memory(remote.bytes.as_ptr(), 5000) };

    remote.registration = ends.far_side.register(&constant).unwrap().unwrap();
    ends.transfer(Read, &local, &remote, &whole(5000)).unwrap();
    assert!(local.bytes == CONSTANT);
    let beyond = ends.transfer(Read, &local, &remote, &[Block::new(0, 1, 5000)]).unwrap_err();
    assert_eq!(beyond.kind(), ErrorKind::Refused { post: 0 });

    remote.registration = ends.far_side.register(&guarded).unwrap().unwrap();
    let refused = ends.again(0).transfer(Write, &local, &remote, &whole(5000)).unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::Refused { post: 0 });
    assert!(remote.bytes == [0; 5000]);
}

fn overlapping_regions_close_separately(site: &dyn Site) {
    let mut ends = site.ends("rc", &Options::default());
    let source = Buffer::new(&ends.near_side, pattern(3000, 9));
    let bytes = vec![0; 10_000];
    let view =
        |start: usize, len| ends.far_side.register(&memory(&bytes[start], len)).unwrap().unwrap();
    let mut views = vec![
        (0, view(0, 9000)),
        (0, view(0, 9000)),
        (3001, view(3001, 3000)),
        (7000, view(7000, 3000)),
    ];
    let _empty = view(0, 0);
    while let Some((start, registration)) = views.pop() {
        let key = ends.near.import_key(&registration.key()).unwrap();
        ends.run(source.post(Write, &key), &whole(3000)).unwrap();
        assert!(bytes[start..][..3000] == source.bytes);
    }
}

fn a_dropped_link_lets_nothing_more_in(site: &dyn Site) {
    let mut ends = site.ends("rc", &Options { ack_timeout: 12, ..Options::default() });
    let source = Buffer::new(&ends.near_side, pattern(4096, 10));
    let target = Buffer::new(&ends.far_side, vec![0; 4096]);
    // The next queue pair may get the dropped one's number.
    ends.far = ends.again(1).far;
    let _next = ends.again(0);
    let error = ends.transfer(Write, &source, &target, &whole(4096)).unwrap_err();
    assert_mentions(&error, &["retries exceeded", "has never worked", "ferrywire doctor"]);
    assert!(target.bytes == [0; 4096]);
}

fn an_unreliable_link_carries_a_stream(site: &dyn Site) {
    let mut ends = site.ends("uc", &Options::default());
    assert!(ends.near.capabilities().stream && !ends.near.capabilities().rma);
    ends.exchange([900_000, 400_000], 11);
}
