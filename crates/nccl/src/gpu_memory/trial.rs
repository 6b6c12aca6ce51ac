//! Finding out which devices reach GPU memory, by registering some.

use ferrywire::{Access, Engine, RawMemory, Settings};
use ferrywire_gpu::{self as gpu, RouteKind, Vendor};
use ferrywire_nccl_setup::Setup;

use super::GpuPath;
use crate::net::Protocol;

/// One of the driver's blocks, so that the trial shares none with the program's memory.
const TRIAL_BYTES: u64 = 2 << 20;

/// UCX has native writes too, but may call the GPU's driver itself. So may libfabric, unless it agrees
/// not to, which it can only for CUDA.
const DRIVER_FREE: [&str; 2] = ["rc", "mlx5"];

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The path of each of `setup`'s devices. `transports` are those that open on this host, and
/// `dma_buf` is what `NCCL_DMABUF_ENABLE` says, and `nccl_protocols` is `NCCL_PROTO`.
///
/// Freeing GPU memory waits for running kernels, so call this only while no communicator is open.
pub fn try_devices(
    setup: &Setup,
    transports: &[&'static str],
    protocol: Option<Protocol>,
    dma_buf: Option<bool>,
    nccl_protocols: Option<&str>,
) -> Vec<GpuPath> {
    let Some(gpu) = gpu::in_use() else { return vec![GpuPath::Unneeded; setup.devices.len()] };
    let refuse_all = |cause: &str| {
        tracing::info!("taking host memory only: {cause}");
        vec![GpuPath::Refused; setup.devices.len()]
    };
    // The one that a peer on another host would get.
    let transport = transports.iter().find(|&&name| name != "shm");
    let may_suit = |&&name: &&&str| {
        DRIVER_FREE.contains(&name) || name == "libfabric" && gpu.vendor() == Vendor::Nvidia
    };
    let Some(&transport) = transport.filter(may_suit) else {
        return refuse_all("the transport is not rc, mlx5 or, for NVIDIA's GPUs, libfabric");
    };
    if protocol == Some(Protocol::SendRecv) {
        return refuse_all(&format!("{} is sendrecv", Protocol::VARIABLE));
    }
    if transport == "libfabric"
        && let Err(cause) =
            setup.devices.iter().try_for_each(|it| setup.check_libfabric(it, nccl_protocols))
    {
        return refuse_all(&cause.to_string());
    }
    let buffer = match gpu.allocate(TRIAL_BYTES) {
        Ok(buffer) => buffer,
        Err(cause) => return refuse_all(&format!("there is no GPU memory to try: {cause}")),
    };

    // All devices take one route, as a buffer may be registered with several.
    for &route in routes(gpu.vendor(), dma_buf) {
        let paths = setup.devices.iter().map(|device| {
            let settings = setup.settings_for(&[device], None).transports(transport);
            let name = &device.name;
            match register(settings, &buffer, route) {
                Ok(()) => {
                    tracing::info!("{name} takes GPU memory by {route}, over {transport} alone");
                    GpuPath::Nic { transport, route }
                }
                Err(cause) => {
                    tracing::info!("{name} takes no GPU memory by {route}: {cause}");
                    GpuPath::Refused
                }
            }
        });
        let paths: Vec<_> = paths.collect();
        if paths.iter().any(|path| path.is_nic_only()) {
            return paths;
        }
    }
    refuse_all(&format!("no NIC registers GPU memory; {}", gpu.vendor().remedy()))
}

/// The host's own choice comes first: dma-buf in NCCL, and peer memory in RCCL. AMD memory that has
/// gone by both routes can silently receive nothing, so a trial must not stray from it.
fn routes(vendor: Vendor, dma_buf: Option<bool>) -> &'static [RouteKind] {
    match (dma_buf, vendor) {
        (Some(false), _) => &[RouteKind::PeerMemory],
        (None, Vendor::Amd) => &[RouteKind::PeerMemory, RouteKind::DmaBuf],
        _ => &[RouteKind::DmaBuf, RouteKind::PeerMemory],
    }
}

fn register(settings: Settings, buffer: &gpu::Buffer, route: RouteKind) -> Result<()> {
    let engine = Engine::new(settings.token(&ferrywire::random_token()?).insecure(false))?;
    let device = gpu::force_route(buffer.address() as usize, buffer.len(), route)?;
    let memory = RawMemory::new(buffer.address(), buffer.len()).device(device);
    // SAFETY: the buffer outlives the engine, which closes its regions.
    let region = unsafe { engine.register_raw("trial", memory, Access::ReadWrite) }?;
    if region.is_on_nic() { Ok(()) } else { Err("the transport would stage it".into()) }
}
