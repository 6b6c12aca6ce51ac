//! What the NCCL plugin makes of its variables and its host. Internal to ferrywire: no stable API.
//!
//! The plugin starts from this, and `ferrywire doctor` reports it, so the two cannot disagree.

mod devices;
mod extras;
mod numbering;

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

pub use devices::{Device, Medium};
use ferrywire::Settings;
use ferrywire_host::variables::{ENGINE, Environment, NCCL};
pub use numbering::InNccl;

/// Each error is the user's to fix, and names the variable.
pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

pub struct Setup {
    /// What every device shares.
    pub settings: Settings,
    /// The RDMA ports in use or, with none, the network interfaces.
    pub devices: Vec<Device>,
    pub warnings: Vec<String>,
}

impl Setup {
    /// What `settings` has outranks NCCL's variables. The result has at least one device.
    pub fn read(environment: &Environment, settings: Settings) -> Result<Self> {
        let interfaces = devices::of_interfaces(environment)?;
        let mut this = Self::with_ports(environment, settings, interfaces[0].address)?;
        if this.devices.is_empty() {
            this.devices = interfaces;
        } else {
            this.ask_nics()?;
        }
        Ok(this)
    }

    /// The same for a copy of another host's sysfs, whose interfaces are not known.
    pub fn of_copy(environment: &Environment, settings: Settings) -> Result<Self> {
        Self::with_ports(environment, settings, (Ipv4Addr::LOCALHOST, 0).into())
    }

    fn with_ports(environment: &Environment, given: Settings, address: SocketAddr) -> Result<Self> {
        let settings = with_variables(given, environment)?;
        let mut this = Self { settings, devices: Vec::new(), warnings: Vec::new() };
        let named = this.settings.transport_names()?;
        if named.is_none_or(|names| names.iter().any(|name| !["shm", "tcp"].contains(name))) {
            this.add_ports(environment, address)?;
        }
        Ok(this)
    }

    /// The settings of an engine that stripes over `members`, for a communicator's traffic class.
    pub fn settings_for(&self, members: &[&Device], class: Option<u8>) -> Settings {
        let mut addresses: Vec<_> = members.iter().map(|it| it.address.to_string()).collect();
        addresses.dedup();
        let mut settings = self.settings.clone().fallback("listen", addresses.join(","));
        let mut ports = Vec::new();
        for device in members {
            let Medium::Rdma { port, is_ethernet, partition_key } = &device.medium else {
                continue;
            };
            ports.push(port.as_str());
            if let Some((key, source)) = partition_key {
                settings = settings.fallback_from("partition_key", key, source);
            }
            let setting = if *is_ethernet { "traffic_class" } else { "service_level" };
            if let Some(class) = class.filter(|_| settings.value(setting).is_none()) {
                settings =
                    settings.fallback_from(setting, class, "the communicator's trafficClass");
            }
        }
        match settings.source("devices") {
            _ if ports.is_empty() => settings,
            Some(source) => settings.set_from("devices", ports.join(","), &source),
            None => settings.devices(&ports.join(",")),
        }
    }
}

fn with_variables(mut settings: Settings, environment: &Environment) -> Result<Settings> {
    // NCCL puts every line of its files into the environment, also one that is ferrywire's.
    for variable in ENGINE.variables {
        if let (Some(setting), Some(typed)) = (variable.setting, environment.typed(variable.name))
            && settings.value(setting).is_none()
        {
            settings = settings.set_from(setting, typed.text, &typed.source);
        }
    }
    settings = settings.fallbacks(environment.settings(&NCCL)?);
    // The plugin always makes a token.
    settings.clone().token("any").validate()?;

    if let Some(exponent) = environment.get("NCCL_IB_TIMEOUT")? {
        // The engine must not give up on a silent peer while its queue pairs would go on.
        let options = settings.options()?;
        let one_try = Duration::from_nanos(4096 << options.ack_timeout);
        let all_tries = one_try * (u32::from(options.retry_count) + 1);
        if all_tries > Duration::from_secs(10) {
            settings = settings.fallback_from("timeout", all_tries.as_secs() + 1, &exponent.source);
        }
    }
    Ok(settings)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(pairs: &[(&str, &str)]) -> Settings {
        with_variables(Settings::new(), &Environment::of(pairs.iter().copied()).for_flagcx())
            .unwrap()
    }

    #[test]
    fn nccl_variables_reach_the_providers_options() {
        let pairs = [
            ("NCCL_IB_GID_INDEX", "3"),
            ("NCCL_IB_TC", "0x6a # lossless"),
            ("NCCL_IB_SL", " '5' "),
            ("NCCL_IB_TIMEOUT", "022"),
            ("NCCL_IB_RETRY_CNT", "4"),
            ("NCCL_IB_PCI_RELAXED_ORDERING", "0"),
            ("NCCL_IB_QPS_PER_CONNECTION", "2"),
            ("FLAGCX_IB_QPS_PER_CONNECTION", "8"),
        ];
        let it = settings(&pairs).options().unwrap();
        assert_eq!((it.gid_index, it.traffic_class, it.service_level), (Some(3), 106, 5));
        assert_eq!((it.ack_timeout, it.retry_count, it.queue_pairs), (18, 4, Some(8)));
        assert!(!it.relaxed_ordering);
        assert_eq!(it.sources.name("gid_index"), "gid_index (NCCL_IB_GID_INDEX)");
    }

    #[test]
    fn a_silent_peer_gets_as_long_as_the_retries_take() {
        assert_eq!(settings(&[("NCCL_IB_TIMEOUT", "14")]).value("timeout"), None);
        assert_eq!(settings(&[("NCCL_IB_TIMEOUT", "22")]).value("timeout").unwrap(), "138");
    }
}
