use ferrywire_transport::Span;

use super::*;

#[test]
fn scattered_bytes_arrive_in_order_between_ends_that_sleep() {
    for (mut sender, mut receiver) in [shm_pair(), tcp_pair(), encrypted(tcp_pair())] {
        let payload: Vec<u8> = (0..24 << 20).map(|i: u32| (i % 251) as u8).collect();
        let mut source = payload.clone();
        let mut target = vec![0; payload.len()];
        let steps = || [1, 7, 300, 4096, 100_001].into_iter().cycle();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let mut rest = &mut source[..];
                let mut steps = steps();
                while !rest.is_empty() {
                    let (head, body) = rest.split_at_mut(rest.len().min(21));
                    let body = spans(body, steps.next().unwrap());
                    // SAFETY: the spans lie in `source`.
                    match unsafe { sender.send(head, &body) }.unwrap() {
                        0 => sleep(&mut *sender, true).unwrap(),
                        count => rest = &mut rest[count..],
                    }
                }
            });
            let mut rest = &mut target[..];
            let mut steps = steps().skip(2);
            while !rest.is_empty() {
                let body = spans(rest, steps.next().unwrap());
                let len = body.iter().map(|span| span.len).sum::<usize>();
                let mut spill = [0; 64];
                // SAFETY: the spans lie in `target`.
                let count = unsafe { receiver.receive(&body, &mut spill) }.unwrap();
                if count == 0 {
                    sleep(&mut *receiver, false).unwrap();
                } else if count > len {
                    rest[len..count].copy_from_slice(&spill[..count - len]);
                }
                rest = &mut rest[count..];
            }
        });
        assert!(target == payload, "{}", sender.describe());
    }
}

#[test]
fn a_hang_up_is_reported_only_after_the_last_byte() {
    for (mut leaving, mut staying) in [shm_pair(), tcp_pair(), encrypted(tcp_pair())] {
        assert_eq!(send(&mut *leaving, &[7; 1000]).unwrap(), 1000);
        drop(leaving);
        assert_eq!(read_to_end(&mut *staying), [7; 1000]);
        let error = std::iter::repeat_with(|| send(&mut *staying, b"x")).find_map(Result::err);
        assert_eq!(error.unwrap().kind(), ErrorKind::HungUp);
    }
}

#[test]
fn receiving_into_nothing_is_no_hang_up() {
    for (mut one, _other) in [shm_pair(), tcp_pair(), encrypted(tcp_pair())] {
        let nothing = [Span { address: std::ptr::dangling_mut(), len: 0 }];
        // SAFETY: the span is empty.
        assert_eq!(unsafe { one.receive(&nothing, &mut []) }.unwrap(), 0);
    }
}
