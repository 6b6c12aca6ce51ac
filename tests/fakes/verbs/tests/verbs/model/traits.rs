//! How one NIC differs from another. The default is a ConnectX-7 on RoCE.

use ferrywire_transport::verbs::sys::MTU_4096;

const MELLANOX: u32 = 0x02c9;
pub const PENSANDO: u32 = 0x1dd8;

/// A NIC's limits and quirks.
#[derive(Clone)]
pub struct Traits {
    pub infiniband: bool,
    /// `None` is a software device, as Soft-RoCE is.
    pub driver: Option<&'static str>,
    pub has_provider: bool,
    pub connects: bool,
    pub numa_node: u32,
    pub mtu: u32,
    pub max_message: u32,
    pub max_mr_size: u64,
    pub max_qp_wr: i32,
    pub max_cqe: i32,
    pub max_sge: i32,
    pub max_sge_rd: i32,
    pub reads: i32,
    pub inline: u32,
    pub atomics: bool,
    /// Access flags that fail a registration.
    pub rejected: u32,
    /// Access flags without which it fails.
    pub required: u32,
    pub lockable: u64,
    /// How many pages all of its registrations may map together.
    pub pages: u64,
    pub vendor: u32,
    /// The features that it can agree on with a NIC of its vendor, as bits.
    pub ece: u32,
    pub gigabits: u32,
    /// NICs with one number share a PCI switch. By default each has its own.
    pub switch: Option<usize>,
    /// On InfiniBand, its subnet's number, if routers join that to others.
    pub subnet: Option<u16>,
}

impl Default for Traits {
    fn default() -> Self {
        Self {
            infiniband: false,
            driver: Some("mlx5_core"),
            has_provider: true,
            connects: true,
            numa_node: 0,
            mtu: MTU_4096,
            max_message: 1 << 30,
            max_mr_size: u64::MAX,
            max_qp_wr: 32768,
            max_cqe: 1 << 22,
            max_sge: 30,
            max_sge_rd: 30,
            reads: 16,
            inline: 828,
            atomics: true,
            rejected: 0,
            required: 0,
            lockable: u64::MAX,
            pages: u64::MAX,
            vendor: MELLANOX,
            ece: 0,
            gigabits: 400,
            switch: None,
            subnet: None,
        }
    }
}

impl Traits {
    /// AMD's NIC, whose kernel driver has a table of about 2^20 pages.
    pub fn ionic() -> Self {
        Self { driver: Some("ionic"), vendor: PENSANDO, pages: 1 << 20, ..Self::default() }
    }

    /// The most segments that work. ionic reports more than the two that MORI keeps to.
    pub fn working_segments(&self) -> i32 {
        if self.vendor == PENSANDO { self.max_sge.min(2) } else { self.max_sge }
    }
}
