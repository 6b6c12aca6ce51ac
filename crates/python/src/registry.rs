//! An engine's registrations, as its Python objects share them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use pyo3::exceptions::PyResourceWarning;
use pyo3::prelude::*;

use crate::deferred::Owner;
use crate::streams::Home;
use crate::{lock, process, text};

/// The engine's handle on a region or a cache. Clearing it unpins the caller's objects.
pub struct Handle<T> {
    inner: Mutex<Option<T>>,
    pub homes: Vec<Home>,
}

impl<T: Clone> Handle<T> {
    pub fn new(inner: T, homes: Vec<Home>) -> Arc<Self> {
        Arc::new(Self { inner: Mutex::new(Some(inner)), homes })
    }

    #[inline]
    pub fn get(&self) -> Option<T> {
        lock(&self.inner).clone()
    }
}

pub trait Clear: Send + Sync {
    fn clear(&self);
}

impl<T: Send> Clear for Handle<T> {
    fn clear(&self) {
        // Dropped after the lock is released.
        let inner = lock(&self.inner).take();
        drop(inner);
    }
}

/// Tensors, and the `ferrywire._tensors.Watch` on the program's own.
#[derive(Clone)]
pub struct Watched {
    pub tensors: ferrywire::Tensors,
    pub watch: Arc<Owner>,
}

/// Something that peers can reach, and that stays open when its Python object is dropped.
#[derive(Clone)]
pub enum Shared {
    Region { handle: Arc<Handle<ferrywire::Region>>, allocated: bool },
    Pages(Arc<Handle<ferrywire::Pages>>),
    Tensors(Arc<Handle<Watched>>),
}

impl Shared {
    fn is_open(&self) -> bool {
        match self {
            Self::Region { handle, .. } => handle.get().is_some_and(|region| !region.is_closed()),
            Self::Pages(handle) => handle.get().is_some_and(|pages| !pages.is_closed()),
            Self::Tensors(handle) => handle.get().is_some_and(|it| !it.tensors.is_closed()),
        }
    }
}

#[derive(Default)]
pub struct Registry {
    shared: Mutex<BTreeMap<String, Shared>>,
    /// The handles that pin a caller's objects.
    pins: Mutex<Vec<Weak<dyn Clear>>>,
}

impl Registry {
    pub fn add_shared(&self, name: &str, shared: Shared) {
        let replaced = lock(&self.shared).insert(name.into(), shared);
        drop(replaced);
    }

    /// Call after closing `name`. Another thread may have taken the name since, and keeps it.
    pub fn remove_closed(&self, name: &str) {
        let mut shared = lock(&self.shared);
        if shared.get(name).is_some_and(|entry| !entry.is_open()) {
            shared.remove(name);
        }
    }

    /// In the order of their names.
    pub fn open(&self) -> Vec<Shared> {
        lock(&self.shared).values().filter(|entry| entry.is_open()).cloned().collect()
    }

    pub fn add_pin(&self, handle: &Arc<impl Clear + 'static>) {
        let mut pins = lock(&self.pins);
        if pins.len() == pins.capacity() {
            pins.retain(|pin| pin.strong_count() > 0);
            let live = pins.len();
            pins.reserve(live);
        }
        pins.push(Arc::downgrade(handle) as Weak<dyn Clear>);
    }

    /// Call after closing the engine.
    pub fn clear(&self) {
        let pins = std::mem::take(&mut *lock(&self.pins));
        pins.iter().filter_map(Weak::upgrade).for_each(|handle| handle.clear());
        let shared = std::mem::take(&mut *lock(&self.shared));
        drop(shared);
    }
}

/// For the destructor of an open registration without a name, which is most likely a leak.
pub fn warn_of_leak(name: &str) {
    if process::is_exiting() {
        return;
    }
    let message = text::message(&format!(
        "{name:?} was dropped while open, and stays registered until its engine closes: close it, \
         give it a name, or register it with shared=False"
    ));
    Python::try_attach(|py| {
        let Ok(message) = std::ffi::CString::new(message) else { return };
        // A destructor can run while an exception propagates.
        let propagating = PyErr::take(py);
        if let Err(error) = PyErr::warn(py, &py.get_type::<PyResourceWarning>(), &message, 1) {
            error.write_unraisable(py, None);
        }
        if let Some(error) = propagating {
            error.restore(py);
        }
    });
}
