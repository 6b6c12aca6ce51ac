//! Sending notifications, and waiting for them.

use std::ffi::c_void;
use std::ptr;
use std::time::Duration;

use ferrywire::Notification;

use crate::arguments::{array, limit, make, required};
use crate::engine::ferrywire_engine;
use crate::errors::{Failure, contain, ferrywire_status};
use crate::peers::ferrywire_peer;
use crate::transfers::ferrywire_transfer;

/// Up to 1 MiB from a peer, sent alone or behind a transfer's data.
pub struct ferrywire_notification(pub(crate) Notification);

/// Sends a notification. Those sent this way keep their order, and wait for no transfer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrywire_notify(
    peer: Option<&ferrywire_peer>,
    data: *const c_void,
    length: usize,
    result: *mut *mut ferrywire_transfer,
) -> ferrywire_status {
    // SAFETY: the header's contract.
    unsafe {
        make(result, || {
            let data = array(data.cast(), length, "data")?;
            Ok(ferrywire_transfer::new(required(peer, "peer")?.inner.notify(data)?))
        })
    }
}

/// Waits for the next notification from any peer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrywire_notification_wait(
    engine: Option<&ferrywire_engine>,
    timeout: f64,
    result: *mut *mut ferrywire_notification,
) -> ferrywire_status {
    let body = || {
        let engine = &required(engine, "engine")?.inner;
        Ok(ferrywire_notification(match limit(timeout)? {
            Some(Duration::ZERO) => engine.try_notification()?.ok_or(Failure::NotYet)?,
            limit => engine.notification(limit)?,
        }))
    };
    // SAFETY: the header's contract.
    unsafe { make(result, body) }
}

/// Its bytes, which last as long as the handle. No 0 is added to them.
#[unsafe(no_mangle)]
pub extern "C" fn ferrywire_notification_data(
    notification: Option<&ferrywire_notification>,
) -> *const c_void {
    notification.map_or(ptr::null(), |notification| notification.0.data().as_ptr().cast())
}

#[unsafe(no_mangle)]
pub extern "C" fn ferrywire_notification_length(
    notification: Option<&ferrywire_notification>,
) -> usize {
    notification.map_or(0, |notification| notification.0.data().len())
}

/// Makes a handle on the connection that it came by.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrywire_notification_peer(
    notification: Option<&ferrywire_notification>,
    result: *mut *mut ferrywire_peer,
) -> ferrywire_status {
    let body = || Ok(ferrywire_peer::new(required(notification, "notification")?.0.peer().clone()));
    // SAFETY: the header's contract.
    unsafe { make(result, body) }
}

#[unsafe(no_mangle)]
pub extern "C" fn ferrywire_notification_free(notification: Option<Box<ferrywire_notification>>) {
    contain(|| drop(notification));
}
