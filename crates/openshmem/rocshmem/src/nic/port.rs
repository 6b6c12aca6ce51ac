//! This rank's one port: the memory that it reaches, and its queue pairs to every rank.

use ferrywire::{Error, ErrorKind, Result};
use ferrywire_job::Job;
use ferrywire_mlx5::Remote;
use ferrywire_transport::verbs::mlx5::lent::{Bundle, Lender, LentPair, Registered};
use ferrywire_transport::{self as transport, Memory};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::placement::all_gather;

pub fn from_nic(cause: transport::Error) -> Error {
    match cause.kind() {
        transport::ErrorKind::Absent => Error::new(ErrorKind::Unsupported, cause.to_string()),
        transport::ErrorKind::Setting => Error::new(ErrorKind::Invalid, cause.to_string()),
        _ => Error::system("the NIC's driver failed", cause),
    }
}

/// Collective: keeps the first half of this rank's result, and gives every rank's second half. If
/// any rank has failed, all do, so that none is left waiting.
pub fn agree<Kept, Told>(job: &Job, outcome: Result<(Kept, Told)>) -> Result<(Kept, Vec<Told>)>
where
    Told: Serialize + DeserializeOwned,
{
    let (kept, told) = match outcome {
        Ok((kept, told)) => (Ok(kept), Ok(told)),
        Err(error) => (Err(error.clone()), Err(error.to_string())),
    };
    let all = all_gather(job, &told)?;
    let context = |rank| format!("ROCSHMEM_BACKEND=gda cannot start on rank {rank}");
    let kept = kept.map_err(|error| error.context(context(job.rank())))?;
    let theirs = all.into_iter().enumerate().map(|(rank, told)| {
        told.map_err(|cause| Error::new(ErrorKind::Unsupported, cause).context(context(rank)))
    });
    Ok((kept, theirs.collect::<Result<_>>()?))
}

/// What peers may do to a range.
#[derive(Clone, Copy, PartialEq)]
pub enum Rights {
    ReadOnly,
    WritesAndAtomics,
}

fn describe(address: usize, len: usize, rights: Rights) -> Result<Memory> {
    let is_open = rights == Rights::WritesAndAtomics;
    Ok(Memory {
        address,
        len: len as u64,
        writable: is_open,
        locally_writable: true,
        nic_atomics: is_open,
        segment: None,
        device: ferrywire_gpu::locate(address, len as u64).map_err(crate::memory::from_driver)?,
    })
}

pub struct Port {
    pub heap: Registered,
    lender: Lender,
}

/// What leads to one rank.
pub struct Path {
    pub heap: Remote,
    pub pairs: Vec<LentPair>,
}

impl Port {
    /// Takes the port nearest to the heap. A host's ranks take equally near ones in turn.
    pub fn open(job: &Job, heap: usize, len: usize) -> Result<Self> {
        let heap = describe(heap, len, Rights::WritesAndAtomics)?;
        let turn = (0..job.rank()).filter(|&rank| job.shares_host(rank)).count();
        let lender = Lender::open(&job.settings().options()?, &heap, turn)
            .map_err(|cause| from_nic(cause).context("it needs a ConnectX NIC"))?;
        Ok(Self { heap: lender.register(&heap).map_err(from_nic)?, lender })
    }

    /// The caller keeps the memory for as long as the result.
    pub fn register(&self, address: usize, len: usize, rights: Rights) -> Result<Registered> {
        self.lender.register(&describe(address, len, rights)?).map_err(from_nic)
    }

    /// Collective. Connects `count` queue pairs to each rank, this one included.
    pub fn connect(job: &Job, port: Result<Self>, count: usize) -> Result<(Self, Vec<Path>)> {
        let introduce = |port: Self| {
            let told = (port.lender.port().clone(), port.heap.address, port.heap.remote_key);
            (port, told)
        };
        let (port, peers) = agree(job, port.map(introduce))?;

        let offers =
            peers.iter().map(|(peer, ..)| port.lender.offer(peer, count).map_err(from_nic));
        let offers = offers.collect::<Result<Vec<_>>>().map(|bundles| {
            let descriptions: Vec<_> = bundles.iter().map(Bundle::describe).collect();
            (bundles, descriptions)
        });
        let (bundles, descriptions) = agree(job, offers)?;

        let paths = (bundles.into_iter().zip(descriptions).zip(peers))
            .map(|((bundle, descriptions), (_, address, key))| {
                let for_this_rank = descriptions.get(job.rank()).map_or(&[][..], Vec::as_slice);
                let pairs = bundle.connect(for_this_rank).map_err(from_nic)?;
                Ok(Path { heap: Remote { address, key }, pairs })
            })
            .collect::<Result<_>>();
        let (paths, _) = agree(job, paths.map(|paths| (paths, ())))?;
        Ok((port, paths))
    }
}
