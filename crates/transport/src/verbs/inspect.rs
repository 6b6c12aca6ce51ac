//! Opening a device, or telling apart the reasons why it will not open.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use ferrywire_host::{self as host, Host};

use super::data_direct::DataDirect;
use super::device::Device;
use super::library::Library;
use super::object::Owned;
use crate::Error;

/// Why a device that sysfs lists cannot be used.
#[derive(Clone, Debug)]
pub struct Obstacle {
    pub cause: String,
    pub remedy: &'static str,
}

impl From<Obstacle> for Error {
    fn from(obstacle: Obstacle) -> Self {
        Self::failed(format!("{}; {}", obstacle.cause, obstacle.remedy))
    }
}

/// What only the open device can tell about a port.
#[derive(Clone, Copy, Debug)]
pub struct Inspection {
    /// The active MTU, in bytes.
    pub mtu: u32,
    pub registers_dmabuf: bool,
}

/// Opens a port's device as an engine would, for `ferrywire doctor`.
pub fn inspect(host: &Host, port: &host::Port) -> Result<Inspection, Obstacle> {
    let library = Library::shared().map_err(|error| Obstacle {
        cause: error.to_string(),
        remedy: "run `apt install libibverbs1 ibverbs-providers` or `dnf install libibverbs`",
    })?;
    let device = open(library, host, &port.device, &[port.number])?;
    let mtu = 128 << device.port(port.number).map_err(unexplained)?.active_mtu.min(5);
    // A driver that has the call gets as far as objecting to the descriptor.
    let registers_dmabuf = library.reg_dmabuf_mr.is_some_and(|register| {
        // SAFETY: the domain is live, and with no descriptor there is no memory to register.
        let outcome = unsafe {
            Owned::new(register(device.domain.as_ptr(), 0, 0, 0, -1, 0), library.dereg_mr)
        };
        let cause = outcome.err().and_then(|cause| cause.raw_os_error());
        !matches!(cause, Some(libc::EOPNOTSUPP | libc::EPROTONOSUPPORT | libc::ENOTTY))
    });
    Ok(Inspection { mtu, registers_dmabuf })
}

/// What a NIC offers beyond writes and reads.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Extras {
    pub atomics: bool,
    /// The sysfs directory of its second PCI device, through which it reaches a GPU.
    pub data_direct: Option<PathBuf>,
}

/// Opens a NIC to ask. One that does not open has none.
pub fn extras(host: &Host, nic: &host::Device) -> Extras {
    let device = Library::shared().ok().and_then(|library| open(library, host, nic, &[]).ok());
    device.map_or_else(Extras::default, |device| Extras {
        atomics: device.has_atomics(),
        data_direct: DataDirect::of(&device, host.root()).map(|direct| direct.directory),
    })
}

pub(super) fn open(
    library: Library,
    host: &Host,
    facts: &host::Device,
    ports: &[u8],
) -> Result<Device, Obstacle> {
    let fallback = match Device::open(library, &facts.name, ports) {
        Ok(Some(device)) => return Ok(device),
        Ok(None) => Obstacle {
            cause: format!("libibverbs has no provider for {}", facts.name),
            remedy: "install it with `apt install ibverbs-providers`, or use the NIC vendor's \
                     library that matches the host's kernel driver",
        },
        Err(error) => unexplained(error),
    };
    Err(node_fault(host, facts).unwrap_or(fallback))
}

fn unexplained(error: Error) -> Obstacle {
    Obstacle { cause: error.to_string(), remedy: "see the kernel's log (`dmesg`)" }
}

/// What is wrong with a device's file, if anything.
fn node_fault(host: &Host, device: &host::Device) -> Option<Obstacle> {
    let name = &device.name;
    let Some(node) = &device.node else {
        let cause = format!("{name} has no verbs interface");
        return Some(Obstacle { cause, remedy: "run `sudo modprobe ib_uverbs` on the host" });
    };
    let path = Path::new("/dev/infiniband").join(node);
    let open = || File::options().read(true).write(true).open(&path);
    let cause = host.is_live().then(open)?.err()?;
    let remedy = match cause.kind() {
        io::ErrorKind::NotFound => {
            "give the container the device: `--device /dev/infiniband` in Docker, or an RDMA \
             device plugin's resource in Kubernetes"
        }
        _ => {
            "let this user read and write it (`sudo chmod 666 /dev/infiniband/uverbs*`); in a \
             container pass it with `--device`, not as a volume"
        }
    };
    Some(Obstacle { cause: format!("{name} needs {}: {cause}", path.display()), remedy })
}
