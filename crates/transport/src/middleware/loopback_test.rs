//! A real library's reads into a GPU. Neither library's usual build takes GPU memory, so host memory
//! is passed off as that once it is registered.

use std::any::Any;
use std::time::Instant;

use ferrywire_test_support::process::{Child, PATIENCE, Role};

use super::region::Region;
use crate::{Block, Direction, Local, Memory, Options, PortPair, Position, Post, Slices};

/// The body of the test at `path`. `R` is what the library registers.
pub fn run<R: Send + Sync + 'static>(path: &'static str, transport: &str, choice: (&str, &str)) {
    let role = Role::new(path);
    if role.is_playing() {
        return role.play(|parent| {
            read::<R>(transport);
            parent.say("passed");
        });
    }
    let mut command = role.command();
    command.env(choice.0, choice.1);
    let mut child = Child::spawn(command);
    assert_eq!(child.hear_within(2 * PATIENCE), "passed");
    child.finish();
}

fn read<R: Send + Sync + 'static>(transport: &str) {
    const LEN: u64 = 10_000;
    let [near, far] = ["rxe0", "rxe1"].map(|device| {
        let options = Options { named: true, devices: Some(device.into()), ..Options::default() };
        crate::open(transport, &options).unwrap()
    });
    let (mut source, mut target) = (vec![7u8; LEN as usize], vec![0u8; LEN as usize]);
    let [from, mut into] = [(&far, &mut source), (&near, &mut target)].map(|(transport, bytes)| {
        let memory = Memory {
            address: bytes.as_mut_ptr().addr(),
            len: LEN,
            writable: true,
            locally_writable: true,
            nic_atomics: false,
            segment: None,
            device: None,
        };
        transport.register(&memory).unwrap().unwrap()
    });
    (&mut *into as &mut dyn Any).downcast_mut::<Region<R>>().unwrap().gpu = Some(0);

    let local = near.ports()[0].addresses[0].clone();
    let route = PortPair { local_port: 0, remote: local.clone(), local, remote_port: 0, lane: 0 };
    let (half, offer) = near.offer(&route).unwrap();
    let (mut owner, answer) = far.answer(&route, &offer).unwrap();
    let mut reader = half.complete(&answer).unwrap();
    let key = reader.import_key(&from.key()).unwrap();
    let post = Post { direction: Direction::Read, local: Local::Registered(&*into), remote: &key };
    let (blocks, start) = ([Block::new(0, 0, LEN)], Instant::now());
    for _ in 0..3 {
        target.fill(0);
        let mut slices = Slices::new(&blocks, Position::default(), LEN);
        while reader.poll().unwrap() == 0 {
            assert!(start.elapsed() < PATIENCE, "the read is never confirmed");
            // SAFETY: the registration outlives the link.
            unsafe { reader.post(post, &mut slices) }.unwrap();
            owner.poll().unwrap();
        }
        assert!(target == source);
    }
}
