//! One rank's support for kernels: its start, its parts and its end.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ferrywire::{Error, ErrorKind, Result};
use ferrywire_job::{Job, UniqueId};
use ferrywire_shmem::raw::{Config, Group, HeapMemory, Members, Pe, invalid, lock};

use crate::failure::{Alarm, Worker};
use crate::heap::Heaps;
use crate::layout::{AtomicOp, Atomics, Context, State, Symbols};
use crate::memory::from_driver;
use crate::nic::Nic;
use crate::proxy::Proxy;
use crate::state::DeviceState;
use crate::teams::Teams;
use crate::{Backend, Failure, HeapKind, Memory, Options, placement};

/// Dropping it ends kernels' service, so every kernel must have ended or been stopped.
pub struct Runtime<'a> {
    // The threads come first, as they use what follows.
    _watcher: Worker,
    proxy: Option<Proxy>,
    nic: Option<Arc<Nic>>,
    state: DeviceState,
    teams: Teams,
    heaps: Heaps,
    alarm: Arc<Alarm>,
    /// The lengths of the registered buffers, by address.
    buffers: Mutex<BTreeMap<usize, usize>>,
    memory: Memory,
    timeout: Duration,
    pe: &'a Pe,
}

/// What is settled before a rank joins its job.
pub struct Plan {
    options: Options,
    memory: Memory,
}

impl Plan {
    /// For the GPU that the calling thread has selected.
    pub fn new(options: Options) -> Result<Self> {
        let uses_gpu = options.heap != Some(HeapKind::Host);
        let memory = if uses_gpu { Memory::of_current_gpu()? } else { Memory::HOST };
        Ok(Self { options, memory })
    }

    /// What the rank is to join with. `invitation` is an id, the rank and the size.
    pub fn config(&self, invitation: Option<(UniqueId, usize, usize)>) -> Result<Config> {
        let size = match invitation {
            Some((_, _, size)) => size,
            None => Job::launched()?.map_or(1, |(_, size)| size),
        };
        let (options, memory) = (self.options.clone(), self.memory);
        let place =
            move |job: &Job, name: &str, len| placement::allocate(job, &options, memory, name, len);
        Ok(Config {
            memory: HeapMemory::Custom(Box::new(place)),
            kernels: memory.gpu(),
            settings: self.options.listening_settings()?,
            invitation,
            ..Config::new(self.options.heap_bytes + Teams::heap_bytes(size), "ROCSHMEM_HEAP_SIZE")
        })
    }

    /// Collective, once `pe` has joined with [`config`](Self::config). `on_failure` is called once,
    /// on any thread, and kernels' waits end when it returns.
    pub fn start(
        self,
        pe: &Pe,
        on_failure: impl Fn(&Failure) + Send + Sync + 'static,
    ) -> Result<Runtime<'_>> {
        let Self { options, memory } = self;
        let n_contexts = options.contexts + 1;
        let heaps = Heaps::map(pe, &options, memory)?;
        let teams = Teams::new(pe, &heaps, memory)?;
        let alarm = Arc::new(Alarm::new(memory, options.timeout, on_failure)?);
        let proxy = (heaps.atomics == Atomics::Proxy)
            .then(|| Proxy::for_rank(pe, memory, n_contexts, alarm.clone()))
            .transpose()?;
        let nic = (options.backend == Backend::Nic)
            .then(|| Nic::connect(pe, &memory, heaps.own.clone(), n_contexts).map(Arc::new))
            .transpose()?;
        let context = |index| Context {
            nic: nic.as_ref().map_or(0, |nic| nic.context(index)),
            ..proxy.as_ref().map(|proxy| proxy.context(index)).unwrap_or_default()
        };
        let state = State {
            my_pe: pe.rank() as i32,
            n_pes: pe.size() as i32,
            heap: heaps.own.start,
            heap_bytes: heaps.own.len() as u64,
            atomics: heaps.atomics,
            world: teams.world(),
            all: teams.all(),
            status: alarm.address(),
            timeout_ms: options.timeout.as_millis().clamp(1, u64::MAX.into()) as u64,
            nic: nic.as_ref().map_or(0, |nic| nic.shared()),
            ..State::default()
        };
        let contexts = (0..n_contexts).map(context).collect();
        Ok(Runtime {
            state: DeviceState::new(memory, state, &heaps.peers, contexts)?,
            _watcher: alarm.watch(nic.clone())?,
            proxy,
            nic,
            teams,
            heaps,
            alarm,
            buffers: Mutex::default(),
            memory,
            timeout: options.timeout,
            pe,
        })
    }
}

impl<'a> Runtime<'a> {
    pub fn pe(&self) -> &'a Pe {
        self.pe
    }

    pub fn memory(&self) -> Memory {
        self.memory
    }

    pub fn heaps(&self) -> &Heaps {
        &self.heaps
    }

    pub fn symbols(&self) -> &Symbols {
        &self.state.symbols
    }

    /// Queues the copies that set a loaded module's variables.
    ///
    /// # Safety
    /// The handles are those of this rank's GPU.
    pub unsafe fn fill_module(&self, module: usize, stream: usize) -> Result<()> {
        // SAFETY: as the caller vouches.
        unsafe { self.state.fill_module(module, stream) }
    }

    pub fn alarm(&self) -> &Arc<Alarm> {
        &self.alarm
    }

    /// Fails once kernels have been stopped.
    pub fn check(&self) -> Result<()> {
        self.alarm.failure().map_or(Ok(()), |failure| Err(failure.error.clone()))
    }

    /// Completes what kernels have posted to the proxy or the NIC.
    pub fn drain(&self) -> Result<()> {
        if let Some(is_drained) = self.proxy.as_ref().map(Proxy::mark) {
            self.pe.wait_for(|| (is_drained() || self.check().is_err()).then_some(()))?;
        }
        if let Some(mut is_drained) = self.nic.as_deref().map(Nic::mark) {
            self.pe.wait_for(|| (is_drained() || self.check().is_err()).then_some(()))?;
        }
        self.check()
    }

    /// Completes what kernels have posted, and takes no more. The rank may then leave its job, whose
    /// closing connections the proxy would take for lost peers.
    pub fn wind_up(&self) -> Result<()> {
        self.drain()?;
        self.proxy.iter().for_each(Proxy::stop);
        Ok(())
    }

    /// Waits for every kernel that is queued on this rank's GPU.
    pub fn finish_kernels(&self) -> Result<()> {
        self.memory.gpu().map_or(Ok(()), |gpu| gpu.finish().map_err(from_driver))
    }

    /// `None` for a handle that is no team's.
    pub fn team(&self, handle: usize) -> Option<Group> {
        self.teams.group(handle)
    }

    /// Collective over `parent`. Gives the new team's handle, if this rank is in it.
    pub fn split(&self, parent: &Group, members: Members) -> Result<Option<usize>> {
        self.teams.split(self.pe, &self.heaps, parent, members)
    }

    pub fn destroy_team(&self, handle: usize) -> Result<()> {
        self.teams.destroy(self.pe, handle)
    }

    /// Whether the host's atomics must go by [`nic_atomic`](Self::nic_atomic).
    pub fn has_nic_atomics(&self) -> bool {
        self.nic.is_some()
    }

    /// Gives the old value. `operands` are the value and what is compared.
    pub fn nic_atomic(
        &self,
        rank: usize,
        word: usize,
        width: u32,
        op: AtomicOp,
        [value, compare]: [u64; 2],
    ) -> Result<u64> {
        let nic = self.nic.as_ref().ok_or_else(|| invalid("this job's NICs apply no atomics"))?;
        if rank >= self.pe.size() {
            return Err(invalid(format!("there is no rank {}", rank as isize)));
        }
        if !word.is_multiple_of(width as usize) {
            return Err(invalid(format!("address {word:#x} is not aligned to {width} bytes")));
        }
        let offset = self.heaps.offset(word, width as usize)? as u64;
        nic.atomic(rank, offset, width, op, [value, compare], self.timeout)
    }

    /// Lets the NIC use a local buffer in place. The other routes gain nothing by it.
    pub fn register(&self, address: usize, len: usize) -> Result<()> {
        let end = address.checked_add(len).filter(|_| address != 0 && len != 0);
        let end =
            end.ok_or_else(|| invalid(format!("{len} bytes at {address:#x} are no buffer")))?;
        let mut buffers = lock(&self.buffers);
        if let Some((other, _)) =
            buffers.range(..end).next_back().filter(|(at, len)| *at + *len > address)
        {
            return Err(invalid(format!("it overlaps the registered buffer at {other:#x}")));
        }
        self.nic.as_ref().map(|nic| nic.register(address, len)).transpose()?;
        buffers.insert(address, len);
        Ok(())
    }

    pub fn unregister(&self, address: usize) -> Result<()> {
        let mut buffers = lock(&self.buffers);
        buffers.remove(&address).ok_or_else(|| {
            Error::new(ErrorKind::Invalid, format!("no buffer is registered at {address:#x}"))
        })?;
        self.nic.iter().for_each(|nic| nic.unregister(address));
        Ok(())
    }
}
