//! Wakes an asyncio loop from engine threads, without the GIL.

use std::future::Future;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};

use pyo3::prelude::*;
use rustix::event::{EventfdFlags, eventfd};

use crate::errors::{OrRaise, invalid, system};
use crate::{lock, modules};

/// A descriptor that turns readable when awaited things, known by tickets, want another poll.
#[pyclass(frozen, module = "ferrywire._native")]
pub struct Bell(Arc<Shared>);

struct Shared {
    event: OwnedFd,
    tickets: Mutex<Vec<u64>>,
}

struct Ringer {
    bell: Arc<Shared>,
    ticket: u64,
}

impl Wake for Ringer {
    fn wake(self: Arc<Self>) {
        let mut tickets = lock(&self.bell.tickets);
        tickets.push(self.ticket);
        if tickets.len() == 1 {
            // Fails only when the counter is full, and then the descriptor is readable already.
            let _ = rustix::io::write(&self.bell.event, &1u64.to_ne_bytes());
        }
    }
}

#[pymethods]
impl Bell {
    #[new]
    fn new() -> PyResult<Self> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|cause| system("making an event descriptor for asyncio", cause))?;
        Ok(Self(Arc::new(Shared { event, tickets: Mutex::default() })))
    }

    fn fileno(&self) -> RawFd {
        self.0.event.as_raw_fd()
    }

    /// Takes the tickets that have rung.
    fn answer(&self) -> Vec<u64> {
        let _ = rustix::io::read(&self.0.event, &mut [0u8; 8]);
        std::mem::take(&mut lock(&self.0.tickets))
    }
}

/// Makes an awaited thing's result, once the GIL is held again.
pub type Finish = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;
type Boxed = Pin<Box<dyn Future<Output = ferrywire::Result<Finish>> + Send>>;

/// One `await`, which `ferrywire._loops` polls.
#[pyclass(frozen, module = "ferrywire._native")]
pub struct Pending(Mutex<Option<Boxed>>);

impl Pending {
    pub fn new(future: impl Future<Output = ferrywire::Result<Finish>> + Send + 'static) -> Self {
        Self(Mutex::new(Some(Box::pin(future))))
    }
}

#[pymethods]
impl Pending {
    /// The result in a tuple, or `None`, after which the bell, if any, will ring with `ticket`.
    fn poll(
        &self,
        py: Python<'_>,
        bell: Option<&Bell>,
        ticket: u64,
    ) -> PyResult<Option<(Py<PyAny>,)>> {
        let mut future = lock(&self.0).take().ok_or_else(|| invalid("it has been awaited"))?;
        let waker = match bell {
            Some(bell) => Waker::from(Arc::new(Ringer { bell: bell.0.clone(), ticket })),
            None => Waker::noop().clone(),
        };
        match py.detach(|| future.as_mut().poll(&mut Context::from_waker(&waker))) {
            Poll::Ready(finish) => Ok(Some((finish.or_raise()?(py)?,))),
            Poll::Pending => {
                *lock(&self.0) = Some(future);
                Ok(None)
            }
        }
    }
}

pub fn coroutine(
    py: Python<'_>,
    future: impl Future<Output = ferrywire::Result<Finish>> + Send + 'static,
) -> PyResult<Bound<'_, PyAny>> {
    modules::LOOPS.get(py)?.call_method1("finish", (Pending::new(future),))
}
