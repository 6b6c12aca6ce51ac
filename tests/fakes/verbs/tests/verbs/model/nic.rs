//! What the model's NICs do with work requests.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use ferrywire_transport::verbs::sys::*;

use super::traits::Traits;

pub struct Nic {
    pub name: String,
    pub traits: Traits,
    pub active: bool,
    /// By slot.
    pub gids: BTreeMap<u8, Gid>,
    /// Each event's type and element.
    pub events: VecDeque<(u32, usize)>,
    /// The event descriptor of each open context.
    pub listeners: Vec<i32>,
    pub locked: u64,
    /// By key, less one.
    pub regions: Vec<Option<Region>>,
}

impl Nic {
    pub fn new(name: String, traits: &Traits) -> Self {
        Self {
            name,
            traits: traits.clone(),
            active: true,
            gids: BTreeMap::new(),
            events: VecDeque::new(),
            listeners: Vec::new(),
            locked: 0,
            regions: Vec::new(),
        }
    }

    pub fn raise(&mut self, event: u32, element: usize) {
        self.events.push_back((event, element));
        for &descriptor in &self.listeners {
            // SAFETY: a context is taken off the list before it closes.
            unsafe { libc::eventfd_write(descriptor, 1) };
        }
    }

    /// The LID by which routers reach it from other subnets.
    pub fn floating_lid(&self) -> Option<u16> {
        self.traits.subnet.map(|subnet| 0xb000 + subnet)
    }
}

pub struct Region {
    pub domain: usize,
    pub address: usize,
    pub iova: u64,
    pub len: u64,
    pub pages: u64,
    pub access: u32,
    pub on_gpu: bool,
    /// Writes that are acknowledged, and still on the PCI bus.
    pub posted: Vec<Posted>,
}

pub struct Posted {
    address: usize,
    bytes: Vec<u8>,
    /// A read passes it, until a strictly ordered write has followed it.
    lets_reads_pass: bool,
}

#[derive(Default)]
pub struct Completions {
    pub size: usize,
    /// Each with how many send queue entries polling it frees.
    pub entries: VecDeque<(Wc, u32, u32)>,
    pub armed: bool,
    pub descriptor: i32,
}

pub struct Request {
    pub header: SendWr,
    pub segments: Vec<Sge>,
    pub inline: Option<Vec<u8>>,
}

// SAFETY: the pointers in a request's header are never followed once it is queued.
unsafe impl Send for Request {}

#[derive(Default)]
pub struct Pair {
    pub nic: usize,
    pub object: usize,
    pub domain: usize,
    pub completions: usize,
    pub reliable: bool,
    pub capacity: QpCap,
    pub attributes: QpAttr,
    pub failed: bool,
    /// The features that it has, and those asked for before it connects.
    pub ece: u32,
    pub wanted_ece: Option<u32>,
    /// Events that have been read and not acknowledged.
    pub open_events: usize,
    /// Send queue entries in use, and how many of them no completion covers yet.
    pub outstanding: u32,
    pub unsignalled: u32,
    pub sends: VecDeque<Request>,
    pub receives: VecDeque<(u64, Sge)>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub doorbells: usize,
    pub requests: usize,
    pub signalled: usize,
    pub reads: usize,
    pub fenced: usize,
    pub inline: usize,
    pub receives: usize,
    pub longest: usize,
}

/// Decides how many copies of an unreliable message arrive.
pub type Impairment = Box<dyn FnMut(&[u8]) -> usize + Send>;

#[derive(Default)]
pub struct Fabric {
    pub nics: Vec<Nic>,
    pub pairs: BTreeMap<u32, Pair>,
    pub completions: BTreeMap<usize, Completions>,
    pub objects: isize,
    pub breaches: Vec<String>,
    pub counts: Counts,
    /// While set, requests wait in their queues.
    pub paused: bool,
    /// While set, writes and reads check their keys and move nothing.
    pub dry: bool,
    pub impairment: Option<Impairment>,
    /// The GPU memory that the one dma-buf stands for, and whether its addresses register plainly.
    pub gpu: Range<usize>,
    pub peer_memory: bool,
    pub is_gpu_amd: bool,
    /// The size of the host's pages, as a power of two, if they are huge.
    pub huge_pages: Option<u32>,
    /// How often a message may have arrived before an earlier write had reached the GPU.
    pub overtakings: usize,
}

impl Fabric {
    pub fn new(nics: Vec<Nic>) -> Self {
        Self { nics, ..Self::default() }
    }

    pub fn require(&mut self, holds: bool, rule: &str) {
        if !holds {
            self.breaches.push(rule.into());
        }
    }

    pub fn resume(&mut self) {
        self.paused = false;
        for number in self.pairs.keys().copied().collect::<Vec<_>>() {
            self.run(number);
        }
    }

    pub fn run(&mut self, number: u32) {
        while !self.paused && self.step(number) {}
    }

    /// Carries out the next request. False if there is none.
    fn step(&mut self, number: u32) -> bool {
        let Some(request) = self.pair(number).sends.pop_front() else { return false };
        // A responder may take a message before it has served the read ahead, unless it is fenced.
        let passes = |next: &Request| {
            next.header.opcode == WR_SEND && next.header.send_flags & SEND_FENCE == 0
        };
        if request.header.opcode == WR_RDMA_READ
            && self.pair(number).sends.front().is_some_and(passes)
            && let Some(peer) = self.peer_of(number)
        {
            self.overtakings += self.gpu_writes_pending(peer);
        }
        let status = match self.pair(number).failed {
            true => WC_WR_FLUSH_ERR,
            false => self.execute(number, &request).err().unwrap_or(WC_SUCCESS),
        };
        if status != WC_SUCCESS {
            // Its receives are flushed first, to hide the cause behind them.
            self.fail(number);
        }
        self.pair(number).unsignalled += 1;
        if status != WC_SUCCESS || request.header.send_flags & SEND_SIGNALED != 0 {
            let frees = std::mem::take(&mut self.pair(number).unsignalled);
            self.complete(number, request.header.wr_id, status, 0, frees);
        }
        true
    }

    /// While paused, does one round trip's work on a NIC, and gives the bytes moved. Its queue
    /// pairs take turns at its rate, and each has only its depth of reads in flight.
    pub fn round_trip(&mut self, nic: usize, microseconds: u64) -> u64 {
        let most = u64::from(self.nics[nic].traits.gigabits) * 125 * microseconds;
        let own = self.pairs.iter().filter(|(_, pair)| pair.nic == nic);
        let mut turns: VecDeque<_> =
            own.map(|(&number, pair)| (number, pair.attributes.max_rd_atomic)).collect();
        let mut moved = 0;
        while let Some((number, reads)) = turns.pop_front() {
            let Some(next) = self.pair(number).sends.front() else { continue };
            let len: u64 = next.segments.iter().map(|segment| u64::from(segment.length)).sum();
            let reads = reads.checked_sub((next.header.opcode == WR_RDMA_READ).into());
            if let Some(reads) = reads.filter(|_| moved + len <= most) {
                self.step(number);
                moved += len;
                turns.push_back((number, reads));
            }
        }
        moved
    }

    pub fn pair(&mut self, number: u32) -> &mut Pair {
        self.pairs.get_mut(&number).unwrap()
    }

    fn fail(&mut self, number: u32) {
        self.pair(number).failed = true;
        while let Some((id, _)) = self.pair(number).receives.pop_front() {
            self.complete(number, id, WC_WR_FLUSH_ERR, 0, 0);
        }
    }

    fn complete(&mut self, number: u32, wr_id: u64, status: u32, len: usize, frees: u32) {
        let queue = self.completions.get_mut(&self.pairs[&number].completions).unwrap();
        // Only the id and the status of a failed completion mean anything.
        let byte_len = if status == WC_SUCCESS { len as u32 } else { 0xdead_beef };
        let entry =
            Wc { wr_id, status, byte_len, opcode: 0xbad, vendor_err: 0x81, ..Wc::default() };
        queue.entries.push_back((entry, number, frees));
        if std::mem::take(&mut queue.armed) {
            // SAFETY: the channel's event descriptor outlives its queue.
            unsafe { libc::eventfd_write(queue.descriptor, 1) };
        }
        let fits = queue.entries.len() <= queue.size;
        self.require(fits, "a completion queue overran");
    }

    /// The region and host address behind a key, if it gives these rights to this range.
    fn translate(&mut self, number: u32, at: Sge, rights: u32) -> Option<(&mut Region, usize)> {
        let pair = &self.pairs[&number];
        let nic = &mut self.nics[pair.nic];
        let region = nic.regions.get_mut((at.lkey as usize).checked_sub(1)?)?.as_mut()?;
        let by_address = nic.traits.driver == Some("ib_qib") && rights <= ACCESS_LOCAL_WRITE;
        let offset =
            at.addr.checked_sub(if by_address { region.address as u64 } else { region.iova })?;
        let allowed = region.domain == pair.domain && region.access & rights == rights;
        let address = region.address.wrapping_add(offset as usize);
        (allowed && offset.checked_add(at.length.into())? <= region.len)
            .then_some((region, address))
    }

    fn load(&mut self, number: u32, at: Sge, rights: u32) -> Option<Vec<u8>> {
        let len = if self.dry { 0 } else { at.length as usize };
        let (region, address) = self.translate(number, at, rights)?;
        // A read pushes home the writes on its way to the same PCI device.
        let on_gpu = region.on_gpu;
        let nic = self.pairs[&number].nic;
        for region in self.nics[nic].regions.iter_mut().flatten().filter(|it| it.on_gpu == on_gpu) {
            let landing = region.posted.extract_if(.., |write| !write.lets_reads_pass);
            landing.for_each(|write| place(write.address, &write.bytes));
        }
        // SAFETY: the range is registered.
        Some(unsafe { std::slice::from_raw_parts(address as *const u8, len) }.to_vec())
    }

    fn store(&mut self, number: u32, at: Sge, rights: u32, bytes: &[u8]) -> Option<()> {
        let (is_amd, nic) = (self.is_gpu_amd, self.pairs[&number].nic);
        let (region, address) = self.translate(number, at, rights)?;
        let (on_gpu, relaxed) = (region.on_gpu, region.access & ACCESS_RELAXED_ORDERING != 0);
        // A completion in host memory does not pass the data before it; an acknowledgement may.
        if on_gpu || (relaxed && rights != ACCESS_LOCAL_WRITE) {
            let lets_reads_pass = on_gpu && is_amd && relaxed;
            region.posted.push(Posted { address, bytes: bytes.to_vec(), lets_reads_pass });
        } else {
            place(address, bytes);
        }
        if on_gpu && !relaxed {
            let earlier = self.nics[nic].regions.iter_mut().flatten().flat_map(|it| &mut it.posted);
            earlier.for_each(|write| write.lets_reads_pass = false);
        }
        Some(())
    }

    /// Adds to a word at queue pair `number`'s end, and gives what it held.
    fn fetch_add(&mut self, number: u32, request: &AtomicWr) -> Result<u64, u32> {
        let has_right = self.pairs[&number].attributes.qp_access_flags & ACCESS_REMOTE_ATOMIC != 0;
        if !has_right || !request.remote_addr.is_multiple_of(8) {
            return Err(WC_REM_INV_REQ_ERR);
        }
        let word = Sge { addr: request.remote_addr, length: 8, lkey: request.rkey };
        let Some((region, address)) = self.translate(number, word, ACCESS_REMOTE_ATOMIC) else {
            return Err(self.refuse(number));
        };
        // A NIC's atomics are atomic against its own, whatever is still on the bus.
        let newest = region.posted.iter().rfind(|write| write.address == address);
        let old = match newest {
            Some(write) => u64::from_ne_bytes(write.bytes[..8].try_into().unwrap()),
            // SAFETY: the word is registered and aligned.
            None => unsafe { (address as *const u64).read() },
        };
        let sum = old.wrapping_add(request.compare_add);
        self.store(number, word, ACCESS_REMOTE_ATOMIC, &sum.to_ne_bytes());
        Ok(old)
    }

    /// The queue pair that hears this one, if there is a path.
    fn peer_of(&self, number: u32) -> Option<u32> {
        let own = &self.pairs[&number];
        let path = &own.attributes.ah_attr;
        let peer = self.pairs.get(&own.attributes.dest_qp_num)?;
        let (from, to) = (&self.nics[own.nic], &self.nics[peer.nic]);
        let has_gids = path.is_global == 1
            && from.gids.contains_key(&path.grh.sgid_index)
            && to.gids.values().any(|gid| *gid == path.grh.dgid);
        let addressed = match from.traits.infiniband {
            true if from.traits.subnet == to.traits.subnet => {
                usize::from(path.dlid) == peer.nic + 1 && (has_gids || path.is_global == 0)
            }
            true => {
                let are_routable = path.grh.sgid_index == 1 && to.gids[&1] == path.grh.dgid;
                has_gids && are_routable && Some(path.dlid) == to.floating_lid()
            }
            false => has_gids,
        };
        let listening = peer.attributes.qp_state >= QPS_RTR
            && !peer.failed
            && (peer.attributes.dest_qp_num, peer.attributes.rq_psn)
                == (number, own.attributes.sq_psn);
        (addressed && listening && from.active && to.active).then_some(own.attributes.dest_qp_num)
    }

    fn execute(&mut self, number: u32, request: &Request) -> Result<(), u32> {
        let Request { header, segments, inline } = request;
        let own = &self.pairs[&number];
        let reading = matches!(header.opcode, WR_RDMA_READ | WR_ATOMIC_FETCH_AND_ADD);
        let (reliable, attributes, own_ece) = (own.reliable, own.attributes, own.ece);
        let len: usize = segments.iter().map(|segment| segment.length as usize).sum();
        self.counts.longest = self.counts.longest.max(len);
        if len > self.nics[own.nic].traits.max_message as usize {
            return Err(WC_LOC_LEN_ERR);
        }
        let mut bytes = inline.clone().unwrap_or_default();
        for &segment in segments.iter().filter(|_| inline.is_none() && !reading) {
            bytes.extend(self.load(number, segment, 0).ok_or(WC_LOC_PROT_ERR)?);
        }
        let Some(peer) = self.peer_of(number) else {
            return if reliable { Err(WC_RETRY_EXC_ERR) } else { Ok(()) };
        };
        let far = &self.pairs[&peer];
        let mismatched = far.attributes.path_mtu != attributes.path_mtu
            && len > 128 << far.attributes.path_mtu.min(attributes.path_mtu);
        let too_many_reads =
            reading && attributes.max_rd_atomic > far.attributes.max_dest_rd_atomic;
        let disagree = far.ece != own_ece;
        if mismatched
            || disagree
            || too_many_reads
            || len > self.nics[far.nic].traits.max_message as usize
        {
            return Err(WC_REM_INV_REQ_ERR);
        }
        let remote = Sge { addr: header.remote_addr, length: len as u32, lkey: header.rkey };
        match header.opcode {
            WR_SEND => self.deliver(peer, &bytes, reliable),
            _ if !reliable => {
                self.require(false, "an unreliable queue pair aimed at remote memory")
            }
            _ if len == 0 => {}
            WR_ATOMIC_FETCH_AND_ADD => {
                self.require(segments.len() == 1 && len == 8, "an atomic's result is not one word");
                // SAFETY: both types describe the same C structure.
                let request = unsafe { &*std::ptr::from_ref(header).cast::<AtomicWr>() };
                let old = self.fetch_add(peer, request)?.to_ne_bytes();
                self.store(number, segments[0], ACCESS_LOCAL_WRITE, &old).ok_or(WC_LOC_PROT_ERR)?;
            }
            WR_RDMA_WRITE => {
                self.store(peer, remote, ACCESS_REMOTE_WRITE, &bytes)
                    .ok_or_else(|| self.refuse(peer))?;
            }
            _ => {
                let bytes =
                    self.load(peer, remote, ACCESS_REMOTE_READ).ok_or_else(|| self.refuse(peer))?;
                let mut rest = bytes.as_slice();
                for &segment in segments {
                    let part = rest.split_off(..rest.len().min(segment.length as usize)).unwrap();
                    self.store(number, segment, ACCESS_LOCAL_WRITE, part).ok_or(WC_LOC_PROT_ERR)?;
                }
            }
        }
        Ok(())
    }

    fn refuse(&mut self, number: u32) -> u32 {
        let pair = &self.pairs[&number];
        self.nics[pair.nic].raise(EVENT_QP_ACCESS_ERR, pair.object);
        self.fail(number);
        WC_REM_ACCESS_ERR
    }

    /// The writes from a queue pair's NIC that have yet to reach the GPU.
    fn gpu_writes_pending(&self, number: u32) -> usize {
        let regions = self.nics[self.pairs[&number].nic].regions.iter().flatten();
        regions.filter(|region| region.on_gpu).map(|region| region.posted.len()).sum()
    }

    fn deliver(&mut self, number: u32, bytes: &[u8], reliable: bool) {
        // As `ibv_reg_mr` promises, a completion follows even relaxed writes into host memory.
        let nic = &mut self.nics[self.pairs[&number].nic];
        for region in nic.regions.iter_mut().flatten().filter(|region| !region.on_gpu) {
            region.posted.drain(..).for_each(|write| place(write.address, &write.bytes));
        }
        self.overtakings += self.gpu_writes_pending(number);
        let impairment = self.impairment.as_mut().filter(|_| !reliable);
        for _ in 0..impairment.map_or(1, |copies| copies(bytes)) {
            let Some((id, at)) = self.pair(number).receives.pop_front() else {
                return self.require(!reliable, "a message found no receive");
            };
            let stored = bytes.len() <= at.length as usize
                && self.store(number, at, ACCESS_LOCAL_WRITE, bytes).is_some();
            self.require(stored, "a message did not fit its receive");
            self.complete(number, id, WC_SUCCESS, bytes.len(), 0);
        }
    }
}

fn place(address: usize, bytes: &[u8]) {
    // SAFETY: callers pass registered ranges.
    unsafe { std::ptr::copy(bytes.as_ptr(), address as *mut u8, bytes.len()) };
}
