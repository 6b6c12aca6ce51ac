//! Which transports work here, and why the others do not.

use std::os::fd::{AsFd, OwnedFd};

use ferrywire::Settings;
use ferrywire_host::{Fabric, Host, Selection};
use ferrywire_transport::{self as transport, ErrorKind, Options};
use serde::Serialize;

#[derive(Clone, Serialize)]
pub struct Transport {
    pub name: &'static str,
    pub works: bool,
    /// Whether a connection tries it under the present settings.
    pub tried: bool,
    pub reason: String,
    #[serde(skip)]
    pub failure: Option<ErrorKind>,
}

pub struct Transports {
    /// Those that a connection tries come first, in its order.
    pub all: Vec<Transport>,
}

impl Transports {
    pub fn tried(&self) -> impl Iterator<Item = &Transport> {
        self.all.iter().filter(|transport| transport.tried)
    }

    pub fn within_host(&self) -> Option<&'static str> {
        self.tried().find(|it| it.works).map(|it| it.name)
    }

    pub fn between_hosts(&self) -> Option<&'static str> {
        self.tried().find(|it| it.works && it.name != "shm").map(|it| it.name)
    }

    /// Whether the settings ask for anything but shared memory and TCP.
    pub fn wants_rdma(&self) -> bool {
        self.tried().any(|it| !matches!(it.name, "shm" | "tcp"))
    }
}

pub fn survey(
    settings: &Settings,
    options: &Options,
    host: &Host,
    selection: &Selection,
) -> Transports {
    let named = settings.transport_names().ok().flatten();
    let order = named.unwrap_or_else(|| transport::AUTOMATIC.to_vec());
    let others = transport::NAMES.into_iter().filter(|name| !order.contains(name));
    let attempt = |name: &str, named| match name {
        "tcp" => Ok(()),
        _ if host.is_live() => {
            transport::open(name, &Options { named, ..options.clone() }).map(drop)
        }
        _ => foresee(name, named, host, selection),
    };
    let judge = |name| {
        let mut tried = order.contains(&name);
        let mut outcome = attempt(name, options.named || !tried);
        let mut reason = String::new();
        // The automatic choice leaves libfabric to the NICs that need it.
        if let Err(cause) = &outcome
            && (name, cause.kind()) == ("libfabric", ErrorKind::Absent)
            && !options.named
            && host.is_live()
        {
            tried = false;
            reason = cause.to_string();
            outcome = attempt(name, true);
        }
        let failure = outcome.as_ref().err().map(transport::Error::kind);
        let reason = outcome.err().map_or(reason, |cause| cause.to_string());
        Transport { name, works: failure.is_none(), tried, reason, failure }
    };
    // Whoever names transports has ruled out the rest, and a copied tree says nothing of them.
    let others = others.filter(|_| host.is_live() && !options.named);
    Transports { all: order.iter().copied().chain(others).map(judge).collect() }
}

/// What a copied tree's hardware would allow, given the libraries.
fn foresee(name: &str, named: bool, host: &Host, selection: &Selection) -> transport::Result<()> {
    let has = |wanted: fn(Fabric) -> bool| selection.selected().any(|it| wanted(it.port.fabric));
    let reason = match name {
        "rc" | "uc" | "mlx5" if host.ports.is_empty() => host.inventory(),
        "rc" | "uc" | "mlx5" if !has(|_| true) => "no RDMA port is usable".into(),
        "rc" | "uc" | "mlx5" if !has(Fabric::suits_verbs) => "these ports need libfabric".into(),
        "libfabric" if !named && !has(|it| matches!(it, Fabric::Other | Fabric::OmniPath)) => {
            "unless named, it serves only EFA, Slingshot and Omni-Path".into()
        }
        _ => return Ok(()),
    };
    Err(transport::Error::new(ErrorKind::Absent, reason))
}

/// While this lives, standard output goes to standard error: UCX logs to the former.
pub struct DivertedOutput(Option<OwnedFd>);

impl DivertedOutput {
    pub fn new() -> Self {
        let saved = std::io::stdout().as_fd().try_clone_to_owned().ok();
        Self(saved.filter(|_| rustix::stdio::dup2_stdout(std::io::stderr()).is_ok()))
    }
}

impl Drop for DivertedOutput {
    fn drop(&mut self) {
        // SAFETY: a null stream stands for all of the C library's.
        unsafe { libc::fflush(std::ptr::null_mut()) };
        // Both descriptors are open, so this cannot fail.
        let _ = self.0.as_ref().map(rustix::stdio::dup2_stdout);
    }
}
