//! This process's sets of tensors.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::layout::{Layout, description_name};
use super::tensor::Tensor;
use super::turnstile::Turnstile;
use crate::api::{Access, Engine, RawMemory, Region};
use crate::error::{Error, Result};
use crate::limits::MAX_NAME;
use crate::runtime::Node;

/// The names of a set's regions are longer than its own.
const LONGEST_NAME: usize = MAX_NAME - 26;

/// A set of named tensors in this process, such as a model's weights.
///
/// It stays registered until [`close`](Self::close) or the engine's end, whatever handles are
/// dropped, unless it is [`Access::Local`]. Change its memory only inside an
/// [`update`](Self::update), and a reader gets one whole version or an error.
///
/// ```
/// use ferrywire::{Access, Engine, Settings, Shard, Tensor, Then};
///
/// let (trainer, server) = (Engine::new(Settings::new())?, Engine::new(Settings::new())?);
/// let memory = trainer.register("memory", vec![0; 8], Access::Local)?;
/// let matrix = Tensor::in_region(&memory, 0, "uint8", 1, &[2, 4])?;
/// let weights = trainer.register_tensors("weights", [("w", matrix)], Access::ReadOnly)?;
/// let update = weights.update(Some(7), None)?;
/// memory.write_at(0, b"abcdefgh")?;
/// update.publish()?;
///
/// // The server holds the last two columns.
/// let landed = server.register("memory", vec![0; 4], Access::Local)?;
/// let columns = Tensor::in_region(&landed, 0, "uint8", 1, &[2, 2])?;
/// let columns = columns.shard(Shard::new(&[2, 4], &[0, 2]));
/// let local = server.register_tensors("weights", [("w", columns)], Access::Local)?;
/// let peer = server.connect(trainer.address())?;
/// let transfer = peer.read_tensors(&local, &peer.tensors("weights")?, Then::nothing())?;
/// transfer.wait()?;
///
/// let mut bytes = [0; 4];
/// landed.read_at(0, &mut bytes)?;
/// assert_eq!((&bytes, transfer.version()), (b"cdgh", Some(7)));
/// # Ok::<(), ferrywire::Error>(())
/// ```
#[derive(Clone)]
pub struct Tensors(Arc<Set>);

struct Set {
    layout: Arc<Layout>,
    label: Region,
    description: Region,
    regions: Vec<Region>,
    turnstile: Arc<Turnstile>,
}

/// Tensors that overlap, or follow each other in one allocation, and so share a region.
struct Stretch {
    addresses: Range<u64>,
    storage: Option<usize>,
    memories: Vec<RawMemory>,
    /// The place of one of them, to name in errors.
    first: usize,
}

impl Engine {
    /// Offers named tensors to peers, all or none, with no copy. See [`Tensors`] for an example.
    ///
    /// The set takes the region name `name`, and names that start with `name#`. Its version is 0.
    pub fn register_tensors(
        &self,
        name: &str,
        tensors: impl IntoIterator<Item = (impl Into<String>, Tensor)>,
        access: Access,
    ) -> Result<Tensors> {
        if name.len() > LONGEST_NAME {
            let len = name.len();
            let message =
                format!("a set of tensors has a name of 1 to {LONGEST_NAME} bytes, not {len}");
            return Err(Error::invalid(message));
        }
        let named = tensors.into_iter().map(|(name, tensor)| (name.into(), tensor));
        let (layout, stretches) = lay_out(self.node.next_id(), named)?;
        let label = self.register(name, Vec::new(), for_labels(access))?;
        let mut regions = Vec::new();
        match self.publish_tensors(&label, layout, stretches, access, &mut regions) {
            Ok(set) => Ok(Tensors(Arc::new(set))),
            Err(error) => close_all(regions.iter().chain([&label])).and(Err(error)),
        }
    }

    /// After an error, `regions` has those that are to be closed.
    fn publish_tensors(
        &self,
        label: &Region,
        layout: Layout,
        stretches: Vec<Stretch>,
        access: Access,
        regions: &mut Vec<Region>,
    ) -> Result<Set> {
        let mut encoded = if access == Access::Local { Vec::new() } else { layout.encode()? };
        for (index, Stretch { addresses, memories, first, .. }) in stretches.into_iter().enumerate()
        {
            let name = layout.region_name(label.name(), index);
            // SAFETY: the memories cover the range, and `Tensor::from_raw` has the same contract.
            let register = |memory| unsafe { self.register_raw(&name, memory, access) };
            let region = RawMemory::joined(addresses, memories).and_then(register);
            regions.push(region.map_err(|cause| {
                let tensor = &layout.tensors[first].name;
                Error::new(cause.kind(), format!("cannot register the tensor {tensor:?}: {cause}"))
            })?);
        }
        let cores = regions.iter().map(|region| region.core.clone()).collect();
        let turnstile = Turnstile::new(layout.serial, cores, access == Access::ReadWrite);

        // The description comes last, as peers find the set by it. It keeps the turnstile.
        let memory = RawMemory::new(encoded.as_mut_ptr(), encoded.len() as u64)
            .owner(Box::new((encoded, turnstile.clone())));
        let description = memory.locate(layout.serial, &description_name(label.name()))?;
        self.node.keepers.add(layout.serial, Arc::downgrade(&turnstile) as _);
        let description = self.add_region(description, for_labels(access))?;
        let (layout, regions) = (Arc::new(layout), std::mem::take(regions));
        Ok(Set { layout, label: label.clone(), description, regions, turnstile })
    }
}

fn for_labels(access: Access) -> Access {
    if access == Access::Local { access } else { Access::ReadOnly }
}

fn lay_out(
    serial: u64,
    tensors: impl Iterator<Item = (String, Tensor)>,
) -> Result<(Layout, Vec<Stretch>)> {
    let mut layout = Layout { serial, ..Layout::default() };
    let mut spans = Vec::new();
    for (place, (name, tensor)) in tensors.enumerate() {
        let (entry, span) = tensor.describe(name)?;
        layout.tensors.push(entry);
        if !span.is_empty() {
            spans.push((span, place, tensor.storage, tensor.memory));
        }
    }
    layout.check_names()?;
    spans.sort_by_key(|(span, ..)| span.start);

    let mut stretches: Vec<Stretch> = Vec::new();
    for (span, place, storage, memory) in spans {
        let joins = |last: &Stretch| {
            let is_same_storage = storage.is_some() && storage == last.storage;
            span.start < last.addresses.end + u64::from(is_same_storage)
        };
        if !stretches.last().is_some_and(joins) {
            let addresses = span.clone();
            stretches.push(Stretch { addresses, storage, memories: Vec::new(), first: place });
        }
        let region = stretches.len() - 1;
        let stretch = &mut stretches[region];
        stretch.addresses.end = stretch.addresses.end.max(span.end);
        stretch.memories.push(memory);
        layout.tensors[place].region = region as u32;
        layout.tensors[place].offset -= stretch.addresses.start;
    }
    layout.regions = stretches.iter().map(|it| it.addresses.end - it.addresses.start).collect();
    Ok((layout, stretches))
}

/// Gives the first error, after trying them all.
fn close_all<'a>(regions: impl Iterator<Item = &'a Region>) -> Result<()> {
    let mut outcome = Ok(());
    for region in regions {
        outcome = outcome.and(region.close());
    }
    outcome
}

impl Tensors {
    /// The name by which peers find it.
    pub fn name(&self) -> &str {
        self.0.label.name()
    }

    /// The names of its tensors, in the order of registration.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.0.layout.names()
    }

    /// The bytes of all its tensors, with tied ones counted under each name.
    pub fn bytes(&self) -> u64 {
        self.0.layout.bytes()
    }

    /// The regions that hold its tensors, by rising address. Plain transfers of them know nothing of versions.
    pub fn regions(&self) -> &[Region] {
        &self.0.regions
    }

    /// The version that it holds: the last update's, or that of a transfer which has filled it
    /// since. `None` while it is being changed, and if it may hold a mixture.
    pub fn version(&self) -> Option<u64> {
        self.node().check_process().ok().and_then(|()| self.0.turnstile.version())
    }

    /// As [`Engine::drain`], for the transfers that use this set.
    pub fn drain(&self, limit: Option<Duration>) -> Result<()> {
        let start = Instant::now();
        let left = || limit.map(|limit| limit.saturating_sub(start.elapsed()));
        self.all_regions().try_for_each(|region| region.drain(left()))
    }

    /// Withdraws every tensor: once this returns `Ok`, nothing more lands in them.
    ///
    /// # Errors
    /// The first error of [`Region::close`], after every region has been tried.
    pub fn close(&self) -> Result<()> {
        close_all(self.all_regions())
    }

    /// Whether `close` has been called on it or on its engine.
    pub fn is_closed(&self) -> bool {
        self.0.description.is_closed()
    }

    /// The name is freed last, as whoever takes it next needs the description's too.
    fn all_regions(&self) -> impl Iterator<Item = &Region> {
        [&self.0.description].into_iter().chain(&self.0.regions).chain([&self.0.label])
    }

    pub(super) fn check_open(&self) -> Result<()> {
        self.node().check_process()?;
        if self.is_closed() {
            return Err(Error::closed(format!("the tensors {:?} are closed", self.name())));
        }
        Ok(())
    }

    pub(in crate::api) fn layout(&self) -> &Arc<Layout> {
        &self.0.layout
    }

    pub(super) fn description(&self) -> &Region {
        &self.0.description
    }

    pub(super) fn node(&self) -> &Arc<Node> {
        &self.0.label.node
    }

    pub(super) fn turnstile(&self) -> &Arc<Turnstile> {
        &self.0.turnstile
    }
}

impl fmt::Debug for Tensors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = self.names().len();
        f.debug_struct("Tensors").field("name", &self.name()).field("count", &count).finish()
    }
}
