//! A device in use: one engine, shared by the device's communicators and registrations.

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use ferrywire::{Engine, ErrorKind, Region, Settings};

use crate::connect::Arrivals;
use crate::failure::{Code, Failure, Result};
use crate::gpu_memory::GpuPath;
use crate::net::Protocol;
use crate::registration::Cache;

pub struct Domain {
    pub engine: Engine,
    pub address: SocketAddr,
    pub secret: u128,
    /// The protocol that the user insists on, or that GPU memory needs.
    pub protocol: Option<Protocol>,
    pub gpu_path: GpuPath,
    /// Stands for the buffer of an empty message, which need not be registered.
    pub nothing: Region,
    pub cache: Mutex<Cache>,
    pub arrivals: Mutex<Arrivals>,
    last_number: AtomicU64,
}

impl Domain {
    pub fn open(settings: Settings, protocol: Option<Protocol>, gpu_path: GpuPath) -> Result<Self> {
        let (settings, protocol) = match gpu_path {
            GpuPath::Nic { transport, .. } => {
                (settings.transports(transport), Some(Protocol::GpuRdma))
            }
            _ => (settings, protocol),
        };
        let system = |message| Failure::new(Code::SystemError, message);
        // The token travels in the handle, so it is always the plugin's own.
        let random = ferrywire::random_token()?;
        let secret = u128::from_str_radix(&random, 16).map_err(|e| system(e.to_string()))?;
        let settings = settings.token(&token(secret)).insecure(false).notifications(true);
        let engine = Engine::new(settings).map_err(|error| match error.kind() {
            ErrorKind::Invalid => Failure::usage(error),
            _ => error.into(),
        })?;
        let address = engine.address().to_socket_addrs().ok().and_then(|mut all| all.next());
        let address = address.ok_or_else(|| {
            system(format!("the advertised address {} does not resolve", engine.address()))
        })?;
        // SAFETY: there is no memory to keep valid.
        let nothing = unsafe { engine.borrow(std::ptr::dangling_mut(), 0) };
        Ok(Self {
            engine,
            address,
            secret,
            protocol,
            gpu_path,
            nothing,
            cache: Mutex::default(),
            arrivals: Mutex::default(),
            last_number: AtomicU64::new(0),
        })
    }

    /// A number for a listener or a region. None is 0 or used twice, so a stale one finds nothing.
    pub fn fresh_number(&self) -> u64 {
        self.last_number.fetch_add(1, Ordering::Relaxed) + 1
    }
}

/// The engine's name for what a domain numbered.
pub fn region_name(number: u64) -> String {
    format!("nccl/{number}")
}

pub fn token(secret: u128) -> String {
    format!("{secret:032x}")
}
