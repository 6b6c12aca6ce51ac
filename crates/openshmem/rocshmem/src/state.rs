//! The structures in device memory from which kernels start.

use std::ffi::CStr;
use std::mem::offset_of;

use ferrywire::Result;
use ferrywire_shmem::raw::invalid;

use crate::layout::{Context, Handle, Peer, State, Symbols};
use crate::memory::from_driver;
use crate::{Block, Memory};

pub struct DeviceState {
    pub symbols: Symbols,
    /// The same in device memory, from where a graph can copy them.
    stored_symbols: Block,
    memory: Memory,
    _blocks: [Block; 4],
}

impl DeviceState {
    /// Stores the three, and fills in the pointers between them.
    pub fn new(
        memory: Memory,
        state: State,
        peers: &[Peer],
        mut contexts: Vec<Context>,
    ) -> Result<Self> {
        let root = memory.device(size_of::<State>())?;
        contexts.iter_mut().for_each(|context| context.state = root.address());
        let n_contexts = contexts.len();
        let (peers, contexts) = (stored(memory, peers)?, stored(memory, &contexts)?);
        let handle = |index| Handle {
            context: contexts.address() + index * size_of::<Context>(),
            team: state.world,
        };
        let pool = stored(memory, &(1..n_contexts).map(handle).collect::<Vec<_>>())?;
        let symbols = Symbols { default_context: handle(0), context_array: pool.address() };
        let state = State {
            peers: peers.address(),
            contexts: contexts.address(),
            n_contexts: n_contexts as u32,
            ..state
        };
        root.write(0, &[state])?;
        let stored_symbols = stored(memory, &[symbols])?;
        Ok(Self { symbols, stored_symbols, memory, _blocks: [root, peers, contexts, pool] })
    }

    /// Queues the copies that set a loaded module's variables.
    ///
    /// # Safety
    /// The handles are those of this rank's GPU.
    pub unsafe fn fill_module(&self, module: usize, stream: usize) -> Result<()> {
        let gpu = self.memory.gpu().ok_or_else(|| invalid("the library is using no GPU"))?;
        let set = |name: &CStr, offset, len| {
            let source = (self.stored_symbols.address() + offset, len);
            // SAFETY: the source lasts until the library ends, and the caller vouches for the rest.
            unsafe { gpu.set_variable(module, name, source, stream) }.map_err(from_driver)
        };
        let default = offset_of!(Symbols, default_context);
        if !set(c"ROCSHMEM_CTX_DEFAULT", default, size_of::<Handle>())? {
            return Err(invalid("the module has no variable ROCSHMEM_CTX_DEFAULT"));
        }
        set(c"rocshmem_ctx_array", offset_of!(Symbols, context_array), size_of::<usize>()).map(drop)
    }
}

fn stored<T: Copy>(memory: Memory, values: &[T]) -> Result<Block> {
    let block = memory.device(size_of_val(values))?;
    block.write(0, values).map(|()| block)
}
