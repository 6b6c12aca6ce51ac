//! Files as regions, and transfers between them and this engine's own memory.

use std::collections::HashMap;
use std::fmt;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use ferrywire_sys::file::{DATA_SYNC, File};
use ferrywire_transport::{self as transport, Block, Direction};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use super::streams::record;
use super::{Access, Engine, Region, Transfer};
use crate::copier::FileBlocks;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Owner, RegionCore, check_alignment, host_memory};
use crate::runtime::Node;

/// Linux takes no offset beyond this.
const LONGEST_FILE: u64 = i64::MAX as u64;

/// How [`Engine::open_file`] opens a file. By default: to read and write, through the page cache.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct FileOptions {
    len: Option<u64>,
    read_only: bool,
    create: bool,
    direct: bool,
    sync: bool,
}

impl FileOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The region's size, if it is not to be the file's. The file grows only as it is written.
    pub fn size(self, len: u64) -> Self {
        Self { len: Some(len), ..self }
    }

    /// Not even this process writes it.
    pub fn read_only(self, read_only: bool) -> Self {
        Self { read_only, ..self }
    }

    /// Makes it, for its user alone, if it does not exist. Nothing is ever truncated.
    pub fn create(self, create: bool) -> Self {
        Self { create, ..self }
    }

    /// Passes the page cache by (`O_DIRECT`). See [`Region::alignment`].
    pub fn direct(self, direct: bool) -> Self {
        Self { direct, ..self }
    }

    /// A write succeeds only once it would outlast a power cut (`O_DSYNC`).
    pub fn sync(self, sync: bool) -> Self {
        Self { sync, ..self }
    }

    fn flags(self) -> OFlags {
        // Without `NONBLOCK`, opening a named pipe would wait.
        let mut flags = OFlags::CLOEXEC | OFlags::NONBLOCK;
        flags.set(OFlags::RDWR, !self.read_only);
        flags.set(OFlags::CREATE, self.create);
        flags.set(OFlags::DIRECT, self.direct);
        flags.set(DATA_SYNC, self.sync);
        flags
    }
}

impl Engine {
    /// Makes a region of a file or a block device. It can be either side of a transfer with a peer,
    /// and [`store`](Self::store) and [`load`](Self::load) reach it from this engine's memory.
    ///
    /// ```
    /// # use ferrywire::{Access, Block, Engine, FileOptions, Settings};
    /// # let path = std::env::temp_dir().join(ferrywire::random_token()?);
    /// let engine = Engine::new(Settings::new())?;
    /// let options = FileOptions::new().create(true).size(1 << 30);
    /// let file = engine.open_file("offload", &path, options, Access::Local)?;
    /// let cache = engine.register("kv", b"page....".to_vec(), Access::Local)?;
    /// engine.store(&cache, &file, &[Block::new(0, 8192, 4)])?.wait()?;
    /// engine.load(&cache, &file, &[Block::new(4, 8192, 4)])?.wait()?;
    ///
    /// let mut bytes = [0; 8];
    /// cache.read_at(0, &mut bytes)?;
    /// assert_eq!(&bytes, b"pagepage");
    /// # std::fs::remove_file(path).unwrap();
    /// # Ok::<(), ferrywire::Error>(())
    /// ```
    pub fn open_file(
        &self,
        name: &str,
        path: impl AsRef<Path>,
        options: FileOptions,
        access: Access,
    ) -> Result<Region> {
        self.node.check_name(name)?;
        let (path, flags) = (path.as_ref(), options.flags());
        let opened = rustix::fs::open(path, flags, Mode::RUSR | Mode::WUSR).and_then(|fd| {
            rustix::fs::fcntl_setfl(&fd, flags - OFlags::NONBLOCK)?;
            Ok(fd)
        });
        let fd = opened.map_err(|cause| match cause {
            Errno::INVAL if options.direct => Error::new(
                ErrorKind::Unsupported,
                format!("cannot open {path:?}: its file system has no O_DIRECT"),
            ),
            _ => Error::system(&format!("cannot open {path:?}"), cause),
        })?;
        self.add_file(name, fd, options.len, access)
    }

    /// As [`open_file`](Self::open_file), for a file that is open. The region has a duplicate of the
    /// descriptor, with its rights and flags, such as `O_DIRECT`. `len` defaults to the file's size.
    pub fn register_file(
        &self,
        name: &str,
        file: impl AsFd,
        len: Option<u64>,
        access: Access,
    ) -> Result<Region> {
        self.node.check_name(name)?;
        let fd = file.as_fd().try_clone_to_owned().map_err(|cause| {
            Error::system(&format!("cannot duplicate the descriptor of {name:?}"), cause)
        })?;
        self.add_file(name, fd, len, access)
    }

    fn add_file(
        &self,
        name: &str,
        fd: OwnedFd,
        len: Option<u64>,
        access: Access,
    ) -> Result<Region> {
        let doing = format!("cannot register the file {name:?}");
        let file = File::new(fd).map_err(|cause| match cause.kind() {
            transport::ErrorKind::Setting => Error::invalid(format!("{doing}: {cause}")),
            _ => Error::system(&doing, cause),
        })?;
        let why = match len.or(file.size) {
            None => "a block device needs its size given",
            Some(len) if len > LONGEST_FILE => "no file has 2^63 bytes",
            _ if access == Access::ReadWrite && !file.is_writable => {
                "it is open only for reading, so peers cannot write it; register it as not writable"
            }
            Some(len) => {
                return self
                    .add_region(RegionCore::of_file(self.node.next_id(), name, file, len), access);
            }
        };
        Err(Error::invalid(format!("{doing}: {why}")))
    }

    /// Copies blocks from memory to a file. A block's `local` side is in the memory.
    pub fn store(&self, memory: &Region, file: &Region, blocks: &[Block]) -> Result<Transfer> {
        self.store_plan(&FilePlan::of(memory, file, blocks)?)
    }

    /// Copies blocks from a file to memory. A block's `local` side is in the memory.
    pub fn load(&self, memory: &Region, file: &Region, blocks: &[Block]) -> Result<Transfer> {
        self.load_plan(&FilePlan::of(memory, file, blocks)?)
    }

    /// [`store`](Self::store), over any number of regions and files.
    pub fn store_plan(&self, plan: &FilePlan) -> Result<Transfer> {
        plan.start(&self.node, Direction::Write)
    }

    /// [`load`](Self::load), over any number of regions and files.
    pub fn load_plan(&self, plan: &FilePlan) -> Result<Transfer> {
        plan.start(&self.node, Direction::Read)
    }
}

impl Region {
    /// Whether it is a file. A file takes no atomics, signals or messages.
    pub fn is_file(&self) -> bool {
        self.core.file_shape().is_some()
    }

    /// What a transfer's offsets in it, and lengths, are multiples of. It is 1 but for a file with
    /// `O_DIRECT`. Memory that is not so aligned works, at the price of a copy.
    pub fn alignment(&self) -> u64 {
        self.core.file_shape().map_or(1, |shape| shape.alignment.into())
    }

    /// Reads or writes a file, and waits.
    ///
    /// # Safety
    /// `bytes` holds `len` bytes, which may be written if the file is read.
    pub(super) unsafe fn copy_with_file(
        &self,
        direction: Direction,
        bytes: *mut u8,
        (offset, len): (u64, u64),
    ) -> Result<()> {
        let core = RegionCore::new(self.node.next_id(), "", host_memory(bytes, len), Owner::Caller);
        let memory = Self { core: Arc::new(core), node: self.node.clone() };
        let plan = FilePlan::of(&memory, self, &[Block::new(0, offset, len)])?;
        plan.start(&self.node, direction)?.wait().map(drop)
    }

    /// Fails if it is a file. `what` is a plural.
    #[inline]
    pub(super) fn check_no_file(&self, what: &str) -> Result<()> {
        if !self.is_file() {
            return Ok(());
        }
        let message = format!("the region {:?} is a file, which takes no {what}", self.name());
        Err(Error::new(ErrorKind::Unsupported, message))
    }
}

/// A reusable list of blocks between one engine's memory and its files, which
/// [`Engine::store_plan`] and [`Engine::load_plan`] move as one [`Transfer`].
#[derive(Default)]
pub struct FilePlan {
    parts: Vec<(Region, Region, Vec<Block>)>,
    /// Each pair's index in `parts`, by the addresses of its regions' shared state.
    index: HashMap<(usize, usize), usize>,
    bytes: u64,
    stream: Option<usize>,
}

impl FilePlan {
    /// An empty plan.
    pub fn new() -> Self {
        Self::default()
    }

    fn of(memory: &Region, file: &Region, blocks: &[Block]) -> Result<Self> {
        let mut plan = Self::new();
        plan.extend(memory, file, blocks).map(|()| plan)
    }

    /// Adds blocks, whose `local` side is in the memory: all of them or, after an error, none.
    ///
    /// # Errors
    /// [`Invalid`](ErrorKind::Invalid) if one does not lie within both regions, or is misaligned.
    pub fn extend(&mut self, memory: &Region, file: &Region, blocks: &[Block]) -> Result<()> {
        let Some(shape) = file.core.file_shape().filter(|_| !memory.is_file()) else {
            let (memory, file) = (memory.name(), file.name());
            return Err(Error::invalid(format!("{memory:?} must be memory, and {file:?} a file")));
        };
        check_alignment((file.name(), shape), blocks, |block| block.remote)?;
        let mut bytes = self.bytes;
        for block in blocks {
            memory.check((block.local, block.len), false)?;
            file.check((block.remote, block.len), false)?;
            let sum = bytes.checked_add(block.len);
            bytes =
                sum.ok_or_else(|| Error::invalid("the blocks add up to more than 2^64 bytes"))?;
        }
        let key = (Arc::as_ptr(&memory.core).addr(), Arc::as_ptr(&file.core).addr());
        let part = *self.index.entry(key).or_insert_with(|| {
            self.parts.push((memory.clone(), file.clone(), Vec::new()));
            self.parts.len() - 1
        });
        let list = &mut self.parts[part].2;
        list.try_reserve(blocks.len())
            .map_err(|_| Error::out_of_memory("the transfer's blocks"))?;
        list.extend(blocks.iter().filter(|block| block.len > 0));
        self.bytes = bytes;
        Ok(())
    }

    /// Has its transfers of GPU memory start after a stream's work, as [`Peer::behind`](crate::Peer::behind) does.
    ///
    /// # Safety
    /// The stream exists whenever the plan is started.
    pub unsafe fn set_stream(&mut self, stream: usize) {
        self.stream = Some(stream);
    }

    /// The bytes that it moves.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    fn start(&self, node: &Arc<Node>, direction: Direction) -> Result<Transfer> {
        node.check_open()?;
        let mut parts = Vec::new();
        for (memory, file, blocks) in &self.parts {
            for region in [memory, file] {
                region.check_engine(node)?;
            }
            if direction == Direction::Write { file } else { memory }.check((0, 0), true)?;
            if !blocks.is_empty() {
                let (memory, file) = (memory.core.clone(), file.core.clone());
                parts.push(FileBlocks { memory, file, blocks: try_clone(blocks)? });
            }
        }
        if parts.is_empty() {
            return Ok(Transfer::done(0));
        }
        let events = record(self.stream, parts.iter().map(|part| &*part.memory))?;
        // SAFETY: `extend` has checked the blocks, and this has checked the rights.
        let transfer = unsafe { node.storage.start((direction, self.bytes), parts) }?;
        transfer.launch_after(&node.copier.detached, events);
        Ok(Transfer::with_files(node.clone(), transfer))
    }
}

fn try_clone(blocks: &[Block]) -> Result<Vec<Block>> {
    let mut copy = Vec::new();
    copy.try_reserve_exact(blocks.len())
        .map_err(|_| Error::out_of_memory("the transfer's blocks"))?;
    copy.extend_from_slice(blocks);
    Ok(copy)
}

impl fmt::Debug for FilePlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FilePlan").field("bytes", &self.bytes).finish_non_exhaustive()
    }
}
