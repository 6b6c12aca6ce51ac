//! A model of some NICs on one switch, behind libibverbs' functions, with a sysfs tree to match.
//!
//! It is stricter than Soft-RoCE: it records each breach of the verbs rules or of a real NIC's,
//! hands a freed key out again at once, and keeps relaxed writes out of memory until a read comes.
//! On an AMD GPU, a strictly ordered write has to come before that read. Each NIC has a budget of pages,
//! a rate and a depth of reads, and a test can watch or hold the calls that are slow on real ones.

mod calls;
mod functions;
mod nic;
mod traits;

use std::fs;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use ferrywire_transport::verbs::{self, sys};
use ferrywire_transport::{Options, Result, Transport};

pub use calls::{Call, Calls};
pub use functions::is_in_driver;
pub use nic::Fabric;
pub use traits::{PENSANDO, Traits};

pub struct Lab {
    pub calls: Arc<Calls>,
    fabric: Arc<Mutex<Fabric>>,
    sysfs: tempfile::TempDir,
}

impl Lab {
    /// Two alike NICs.
    pub fn pair(traits: Traits) -> Self {
        Self::new(&[traits.clone(), traits])
    }

    pub fn new(nics: &[Traits]) -> Self {
        static LABS: AtomicUsize = AtomicUsize::new(0);
        let number = LABS.fetch_add(1, Ordering::Relaxed);
        let named =
            |(index, traits): (_, &Traits)| nic::Nic::new(format!("lab{number}_{index}"), traits);
        let fabric = Fabric::new(nics.iter().enumerate().map(named).collect());
        let lab = Self {
            calls: Arc::default(),
            fabric: Arc::new(Mutex::new(fabric)),
            sysfs: tempfile::tempdir().unwrap(),
        };
        for (index, traits) in nics.iter().enumerate() {
            lab.lay_out(index, traits);
            if traits.has_provider {
                functions::list(&lab.name(index), &lab.fabric, &lab.calls, index);
            }
        }
        lab
    }

    fn lay_out(&self, nic: usize, traits: &Traits) {
        let root = self.sysfs.path();
        let device = self.directory(nic);
        let pci = self.switch_of(nic).join(format!("0000:01:{nic:02x}.0"));
        write(&pci.join("numa_node"), &traits.numa_node.to_string());
        write(&device.join("node_type"), "1: CA");
        std::os::unix::fs::symlink(pci, device.join("device")).unwrap();
        if let Some(driver) = traits.driver {
            fs::create_dir_all(root.join(driver)).unwrap();
            std::os::unix::fs::symlink(root.join(driver), device.join("device/driver")).unwrap();
        }
        write(&root.join(format!("class/infiniband_verbs/uverbs{nic}/ibdev")), &self.name(nic));
        let link_layer = if traits.infiniband { "InfiniBand" } else { "Ethernet" };
        write(&device.join("ports/1/link_layer"), link_layer);
        write(&device.join("ports/1/phys_state"), "5: LinkUp");
        write(&device.join("ports/1/rate"), &format!("{} Gb/sec (4X NDR)", traits.gigabits));
        self.set_active(nic, true);
        let Some(subnet) = traits.subnet else {
            return self.move_gid(nic, if traits.infiniband { 0 } else { 3 + nic as u8 % 8 });
        };
        let floating_lid = self.fabric().nics[nic].floating_lid().unwrap();
        let gid = |lid| Ipv6Addr::new(0xfec0, 0, lid, subnet, 0xa088, 0xc203, 0, nic as u16 + 1);
        self.set_gids(nic, &[(0, gid(0)), (1, gid(floating_lid))]);
    }

    fn switch_of(&self, nic: usize) -> PathBuf {
        let switch = self.fabric().nics[nic].traits.switch.unwrap_or(nic);
        self.sysfs.path().join(format!("devices/pci0000:{switch:02x}/0000:{switch:02x}:01.0"))
    }

    /// Puts a PCI device behind the same switch as a NIC, and gives its address.
    pub fn add_neighbour(&self, nic: usize) -> String {
        let root = self.sysfs.path();
        let address = "0000:7f:00.0";
        let place = self.switch_of(nic).join(address);
        write(&place.join("numa_node"), &self.fabric().nics[nic].traits.numa_node.to_string());
        fs::create_dir_all(root.join("bus/pci/devices")).unwrap();
        std::os::unix::fs::symlink(place, root.join("bus/pci/devices").join(address)).unwrap();
        address.into()
    }

    fn directory(&self, nic: usize) -> PathBuf {
        self.sysfs.path().join("class/infiniband").join(self.name(nic))
    }

    pub fn name(&self, nic: usize) -> String {
        self.fabric().nics[nic].name.clone()
    }

    pub fn fabric(&self) -> MutexGuard<'_, Fabric> {
        self.fabric.lock().unwrap()
    }

    /// Changes a port's state without an event.
    pub fn set_active(&self, nic: usize, active: bool) {
        write(
            &self.directory(nic).join("ports/1/state"),
            if active { "4: ACTIVE" } else { "1: DOWN" },
        );
        self.fabric().nics[nic].active = active;
    }

    pub fn raise(&self, nic: usize, event: u32) {
        self.fabric().nics[nic].raise(event, 1);
    }

    /// Puts the NIC's only GID in a slot, with holes before it.
    pub fn move_gid(&self, nic: usize, slot: u8) {
        self.set_gids(nic, &[(slot, Ipv4Addr::new(192, 0, 2, nic as u8 + 1).to_ipv6_mapped())]);
    }

    fn set_gids(&self, nic: usize, gids: &[(u8, Ipv6Addr)]) {
        let port = self.directory(nic).join("ports/1");
        for index in 0..16 {
            let gid = gids.iter().find(|(slot, _)| *slot == index);
            let segments = gid.map_or([0; 8], |(_, gid)| gid.segments());
            write(
                &port.join(format!("gids/{index}")),
                &segments.map(|it| format!("{it:04x}")).join(":"),
            );
        }
        for (slot, _) in gids {
            write(&port.join(format!("gid_attrs/types/{slot}")), "RoCE v2");
            write(&port.join(format!("gid_attrs/ndevs/{slot}")), &format!("eth{nic}"));
        }
        let held = gids.iter().map(|(slot, gid)| (*slot, sys::Gid { raw: gid.octets() }));
        self.fabric().nics[nic].gids = held.collect();
    }

    /// Opens a provider on one NIC.
    pub fn open(&self, name: &str, nic: usize, options: &Options) -> Result<Arc<dyn Transport>> {
        self.open_all(name, &Options { devices: Some(self.name(nic)), ..options.clone() })
    }

    pub fn open_all(&self, name: &str, options: &Options) -> Result<Arc<dyn Transport>> {
        let options = Options { sysfs: self.sysfs.path().into(), ..options.clone() };
        // SAFETY: the model behaves as the library does.
        unsafe { verbs::open_with(functions::LIBRARY, name, &options) }
    }
}

/// Declared first in a test, it is dropped last, and fails the test for a breach or a leak.
impl Drop for Lab {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            let fabric = self.fabric();
            assert_eq!(fabric.breaches, Vec::<String>::new());
            assert_eq!(fabric.objects, 0, "verbs objects leaked");
        }
    }
}

fn write(path: &Path, text: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, format!("{text}\n")).unwrap();
}
