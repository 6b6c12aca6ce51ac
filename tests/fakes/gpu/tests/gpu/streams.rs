//! Events behind the application's streams.

use std::thread;

use ferrywire_test_gpu::{Count, Driver, Stream};
use ferrywire_test_support::process::eventually;

use crate::assert_says;
use crate::memory::{Memory, assert_no_error_is_left};

on_every_gpu!(an_idle_default_stream_needs_no_event);

on_stand_ins!(
    an_event_is_reached_after_the_work_before_it,
    an_event_does_not_wait_for_later_work,
    a_capturing_stream_is_refused_and_unharmed,
    a_handle_of_no_stream_is_an_error,
);

fn an_idle_default_stream_needs_no_event() {
    let memory = Memory::allocate(0, 8);
    for stream in [0, 1, 2] {
        assert!(memory.device.record(stream).unwrap().is_none());
    }
}

fn an_event_is_reached_after_the_work_before_it(driver: Driver) {
    let memory = Memory::allocate(1, 1);
    let defaults = [0, 1, 2].map(|handle| Stream::from_handle(driver, 1, handle));
    let created = [1, 2].map(|gpu| Stream::new(driver, gpu));
    for (byte, stream) in (1..).zip(defaults.into_iter().chain(created)) {
        let write = stream.queue_write(memory.address, &[byte]);
        let waits = driver.count(Count::Waits);
        let event = memory.device.record(stream.handle).unwrap().unwrap();
        assert_eq!(driver.count(Count::Waits), waits);
        assert_no_error_is_left(driver);
        thread::scope(|scope| {
            let memory = &memory;
            let waiter = scope.spawn(move || event.wait().map(|()| memory.read()));
            eventually("the thread waits", || driver.count(Count::Waits) > waits);
            assert_eq!(memory.read(), [byte - 1]);
            assert!(!waiter.is_finished());
            drop(write);
            assert_eq!(waiter.join().unwrap().unwrap(), [byte]);
        });
        assert!(memory.device.record(stream.handle).unwrap().is_none());
    }
    assert_eq!(driver.count(Count::BusyEventWaits), 0);
}

fn an_event_does_not_wait_for_later_work(driver: Driver) {
    let (memory, stream) = (Memory::allocate(0, 1), Stream::new(driver, 0));
    let earlier = stream.queue_write(memory.address, &[1]);
    let event = memory.device.record(stream.handle).unwrap().unwrap();
    let later = stream.queue_write(memory.address, &[2]);
    drop(earlier);
    event.wait().unwrap();
    assert_eq!(memory.read(), [1]);
    drop(later);
    assert_eq!(memory.read(), [2]);
}

fn a_capturing_stream_is_refused_and_unharmed(driver: Driver) {
    let (memory, stream) = (Memory::allocate(0, 8), Stream::new(driver, 0));
    let has_survived = stream.capture(|| {
        // The legacy stream would wait for the capturing one.
        for handle in [stream.handle, 0, 1] {
            assert_says(memory.device.record(handle).err().unwrap(), &["graph is being captured"]);
        }
        memory.write(b"no harm");
    });
    assert!(has_survived);
    assert_no_error_is_left(driver);
}

fn a_handle_of_no_stream_is_an_error(_: Driver) {
    let error = Memory::allocate(0, 8).device.record(0x1230).err().unwrap();
    assert_says(error, &["Test GPU A", "invalid resource handle"]);
}
