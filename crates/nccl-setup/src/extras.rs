//! What only an open NIC tells of itself: its atomics, Data Direct, and how it writes to a GPU.

use std::fs;

use ferrywire_host::Host;
use ferrywire_transport::libfabric::{self, GpuWrites};
use ferrywire_transport::verbs;

use crate::{Device, Medium, Result, Setup};

/// The transports whose links post a NIC's atomics.
const WITH_ATOMICS: [&str; 2] = ["rc", "mlx5"];

impl Setup {
    pub(crate) fn ask_nics(&mut self) -> Result<()> {
        let options = self.settings.options()?;
        let host = Host::read(&options.sysfs);
        for device in &mut self.devices {
            let Medium::Rdma { port, .. } = &device.medium else { continue };
            let is_it =
                |it: &&ferrywire_host::Port| *port == format!("{}:{}", it.device.name, it.number);
            let Some(port) = host.ports.iter().find(is_it) else { continue };
            let extras = verbs::extras(&host, &port.device);
            device.has_atomics = extras.atomics;
            // NCCL pairs GPUs with NICs by their place on the bus, and names such a NIC this way.
            if let Some(directory) = extras.data_direct.filter(|_| options.data_direct) {
                device.name += "_dma";
                device.pci_path = Some(fs::canonicalize(&directory).unwrap_or(directory));
                device.has_data_direct = true;
            }
        }
        Ok(())
    }

    /// Fails, with the reason, unless NCCL's kernels may wait for what libfabric writes to an NVIDIA
    /// GPU through `device`. `protocols` is `NCCL_PROTO`.
    pub fn check_libfabric(&self, device: &Device, protocols: Option<&str>) -> Result<()> {
        match libfabric::gpu_writes(
            &self.settings_for(&[device], None).transports("libfabric").options()?,
        )? {
            GpuWrites::NeedTheDriver => Err("libfabric may call the GPU's driver".into()),
            GpuWrites::Unordered if !protocols.is_some_and(is_simple_alone) => {
                Err("its writes land in no order, which needs NCCL_PROTO=Simple".into())
            }
            _ => Ok(()),
        }
    }

    /// An allowed transport by which every device has atomics, or why there is none.
    pub fn transport_with_atomics(&self) -> Result<&'static str> {
        let mut transports = self.settings.transport_names()?.unwrap_or(vec!["rc"]);
        transports.retain(|name| WITH_ATOMICS.contains(name));
        let Some(transport) = transports.first() else {
            return Err("the allowed transports include neither rc nor mlx5".into());
        };
        match self.devices.iter().find(|device| !device.has_atomics) {
            Some(device) => Err(format!("{} has no RDMA atomics", device.name).into()),
            None => Ok(transport),
        }
    }
}

/// Whether `NCCL_PROTO` rules out LL and LL128, whose kernels take a flag as proof of the bytes by it.
fn is_simple_alone(protocols: &str) -> bool {
    matches!(protocols.to_ascii_lowercase().as_str(), "simple" | "^ll,ll128" | "^ll128,ll")
}
