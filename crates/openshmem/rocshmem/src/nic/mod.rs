//! The route on which kernels post to an mlx5 NIC themselves.

use std::ops::Range;
use std::time::Duration;

use ferrywire::{Error, ErrorKind, Result};
use ferrywire_shmem::raw::Pe;

use crate::Memory;
use crate::layout::AtomicOp;

pub enum Nic {}

impl Nic {
    pub fn connect(_: &Pe, _: &Memory, _heap: Range<usize>, _contexts: usize) -> Result<Self> {
        Err(Error::new(ErrorKind::Unsupported, "this build has no ROCSHMEM_BACKEND=gda"))
    }

    pub fn shared(&self) -> usize {
        match *self {}
    }

    pub fn context(&self, _index: usize) -> usize {
        match *self {}
    }

    pub fn register(&self, _address: usize, _len: usize) -> Result<()> {
        match *self {}
    }

    pub fn unregister(&self, _address: usize) {}

    #[allow(clippy::too_many_arguments)]
    pub fn atomic(
        &self,
        _pe: usize,
        _offset: u64,
        _width: u32,
        _op: AtomicOp,
        _value: u64,
        _compare: u64,
        _timeout: Option<Duration>,
    ) -> Result<u64> {
        match *self {}
    }

    pub fn check(&self) -> Option<(usize, String)> {
        match *self {}
    }
}

pub fn explain([syndrome, vendors]: [u64; 2]) -> String {
    format!("syndrome {syndrome:#x}, vendor's syndrome {vendors:#x}")
}
