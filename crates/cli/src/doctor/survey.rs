//! The facts about a host, gathered with the engine's own code.

use ferrywire::Settings;
use ferrywire_host::{Choice, DeviceList, Host, Selection, Verdict};
use ferrywire_transport::verbs::{self, Inspection, Obstacle};
use ferrywire_transport::{ErrorKind, Options};

use super::gpus::{self, Gpus};
use super::transports::{self, Transports};
use super::variables::{Part, Variables};

/// What RoCE's headers take of an Ethernet frame, at most.
const ROCE_HEADERS: u32 = 96;

pub struct Survey {
    pub settings: Settings,
    /// The settings that could be read, with defaults for the rest.
    pub options: Options,
    pub devices: DeviceList,
    pub host: Host,
    pub selection: Selection,
    /// One for each choice; `None` in a copied tree.
    pub inspections: Vec<Option<Result<Inspection, Obstacle>>>,
    pub transports: Transports,
    pub gpus: Gpus,
    pub variables: Variables,
}

impl Survey {
    pub fn take(settings: Settings) -> Self {
        // A bad setting becomes a finding, and must not hide the rest of the report.
        let options = settings.options().unwrap_or_else(|_| Options {
            sysfs: settings.value("sysfs").map_or_else(|| Options::default().sysfs, Into::into),
            devices: settings.value("devices").filter(|list| DeviceList::parse(list).is_ok()),
            ..Options::default()
        });
        let devices = DeviceList::parse(options.devices.as_deref().unwrap_or(""));
        let devices = devices.unwrap_or_default();
        let host = Host::read(&options.sysfs);
        let selection = host.select(&devices, options.gid_index);
        let inspect = |port| host.is_live().then(|| verbs::inspect(&host, port));
        Self {
            inspections: host.ports.iter().map(inspect).collect(),
            transports: transports::survey(&settings, &options, &host, &selection),
            gpus: gpus::survey(&host),
            variables: Variables::read(&host),
            settings,
            options,
            devices,
            host,
            selection,
        }
    }

    /// An engine refuses a bad setting, and does not fall back on a slower transport.
    pub fn settings_allow_an_engine(&self) -> bool {
        let is_refused = self.transports.tried().any(|it| it.failure == Some(ErrorKind::Setting));
        let contradicts_host =
            self.transports.wants_rdma() && self.selection.check(&self.options.sources).is_err();
        self.settings.validate().is_ok() && !is_refused && !contradicts_host
    }

    /// The list that steers `part`: ferrywire's own, or else the part's.
    pub fn devices_of<'a>(&'a self, part: &'a Part) -> &'a DeviceList {
        let list = part.list().filter(|_| self.devices.is_empty());
        list.map_or(&self.devices, |resolved| &resolved.devices)
    }

    /// The ports that the device list allows.
    pub fn listed(&self) -> impl Iterator<Item = &Choice> {
        self.selection.choices.iter().filter(|choice| choice.verdict != Verdict::Unlisted)
    }

    pub fn inspection(&self, choice: &Choice) -> Option<&Result<Inspection, Obstacle>> {
        let index = self.host.ports.iter().position(|port| port.name() == choice.port.name())?;
        self.inspections[index].as_ref()
    }

    /// Whether the GPU exports dma-bufs and the selected NICs take them, where that can be told.
    pub fn has_dmabuf_route(&self, gpu: &gpus::Gpu) -> Option<bool> {
        let mut open =
            self.selection.selected().filter_map(|it| self.inspection(it)?.as_ref().ok());
        Some(gpu.exports_dmabuf? && open.all(|nic| nic.registers_dmabuf))
    }

    /// The RDMA MTU: the device's word or, in a copied tree, what fits the interface's frames.
    pub fn mtu(&self, choice: &Choice) -> Option<u32> {
        if let Some(Ok(inspection)) = self.inspection(choice) {
            return Some(inspection.mtu);
        }
        let room = choice.port.interface_mtu(choice.gid()?)?.checked_sub(ROCE_HEADERS)?;
        [4096, 2048, 1024, 512, 256].into_iter().find(|&mtu| mtu <= room)
    }
}
