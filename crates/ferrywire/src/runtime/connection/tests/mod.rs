//! What one thread sees of a connection while another is halfway through a step.

mod waking;

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Duration;

use ferrywire_sys::sync::lock;

use crate::poll::poll_until;
use crate::session::RailIndex;
use crate::{Engine, Settings};

const PATIENCE: Duration = Duration::from_secs(120);

#[test]
fn after_a_pause_no_rail_is_free_to_be_read_before_the_sockets_have_been_asked() {
    let open = || Engine::new(Settings::new().transports("tcp").timeout(PATIENCE)).unwrap();
    let (near, far) = (open(), open());
    let _peer = near.connect(far.address()).unwrap();
    let connection = near.node.peers()[0].clone();

    // The next tick finds itself overdue, and is then held up on its way to this socket.
    let session = lock(&connection.core);
    let socket = connection.slots.get(RailIndex(0)).lock();
    connection.tick_due.store(0, Relaxed);
    connection.is_holding.store(false, Relaxed);
    drop(session);
    std::thread::scope(|scope| {
        scope.spawn(|| connection.tick_now());
        let has_ticked = poll_until(PATIENCE, || connection.tick_due.load(Acquire) != 0);
        let is_holding = connection.is_holding.load(Relaxed);
        drop(socket);
        assert!(has_ticked && is_holding);
    });
}
