//! Wakes an asyncio loop from engine threads, without the GIL.

use std::future::Future;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use rustix::event::{EventfdFlags, eventfd};

use crate::errors::{OrRaise, invalid, system};
use crate::{lock, modules};

/// A descriptor that turns readable when a future is woken. Each future is known by a token.
#[pyclass(frozen, module = "ferrywire._native")]
pub struct WakeQueue(Arc<Shared>);

struct Shared {
    event: OwnedFd,
    tokens: Mutex<Vec<u64>>,
}

struct TokenWaker {
    queue: Arc<Shared>,
    token: u64,
}

impl Wake for TokenWaker {
    fn wake(self: Arc<Self>) {
        let mut tokens = lock(&self.queue.tokens);
        tokens.push(self.token);
        if tokens.len() == 1 {
            // Fails only when the counter is full, and then the descriptor is readable already.
            let _ = rustix::io::write(&self.queue.event, &1u64.to_ne_bytes());
        }
    }
}

#[pymethods]
impl WakeQueue {
    #[new]
    fn new() -> PyResult<Self> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|cause| system("making an event descriptor for asyncio", cause))?;
        Ok(Self(Arc::new(Shared { event, tokens: Mutex::default() })))
    }

    fn fileno(&self) -> RawFd {
        self.0.event.as_raw_fd()
    }

    /// Takes the tokens that have been woken.
    fn take(&self) -> Vec<u64> {
        let _ = rustix::io::read(&self.0.event, &mut [0u8; 8]);
        std::mem::take(&mut lock(&self.0.tokens))
    }
}

/// Makes a future's Python result, once the GIL is held again.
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
    /// The result in a tuple, or `None`, and then `queue` gets `token` on a wake-up.
    fn poll(
        &self,
        py: Python<'_>,
        queue: Option<&WakeQueue>,
        token: u64,
    ) -> PyResult<Option<(Py<PyAny>,)>> {
        let mut future = lock(&self.0).take().ok_or_else(|| invalid("it has been awaited"))?;
        let waker = match queue {
            Some(queue) => Waker::from(Arc::new(TokenWaker { queue: queue.0.clone(), token })),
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

    /// Drops the future now. A cancelled task's traceback would keep it alive.
    fn discard(&self) {
        let future = lock(&self.0).take();
        drop(future);
    }
}

/// A coroutine that gives the future's result. Cancelling it drops the future.
pub fn coroutine(
    py: Python<'_>,
    future: impl Future<Output = ferrywire::Result<Finish>> + Send + 'static,
) -> PyResult<Bound<'_, PyAny>> {
    modules::LOOPS.get(py)?.call_method1("finish_or_drop", (Pending::new(future),))
}

/// Converts a value once the GIL is held again.
pub fn finish<T>(value: T) -> Finish
where
    T: for<'py> IntoPyObject<'py> + Send + 'static,
{
    Box::new(|py| value.into_py_any(py))
}

/// The coroutine of `close_async`.
pub fn close<'py, T>(owner: &Bound<'py, T>) -> PyResult<Bound<'py, PyAny>> {
    modules::LOOPS.get(owner.py())?.call_method1("close", (owner.as_any(),))
}

/// The coroutine of `__aenter__`.
pub fn enter<'py, T>(owner: &Bound<'py, T>) -> PyResult<Bound<'py, PyAny>> {
    modules::LOOPS.get(owner.py())?.call_method1("enter", (owner.as_any(),))
}

/// The coroutine of `__aexit__`.
pub fn leave<'py, T>(
    owner: &Bound<'py, T>,
    exception: &Bound<'py, PyTuple>,
) -> PyResult<Bound<'py, PyAny>> {
    modules::LOOPS.get(owner.py())?.call_method1("leave", (owner.as_any(), exception))
}
