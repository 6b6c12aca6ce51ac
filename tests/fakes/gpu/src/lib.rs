//! Stand-ins for the CUDA and HIP drivers. Internal to ferrywire: for tests only.
//!
//! Each has three GPUs, at `0000:1b:00.0`, `0000:9b:00.0` and `0000:db:00.0`. The CPU faults on
//! their memory, and work happens only when its stream is waited for. They run the copy kernel's
//! real source, and a kernel that touches what its GPU cannot reach ends that GPU's work for good.
//! IPC handles work between the processes of one PID namespace, and descriptors between any.
//!
//! | Variable | Effect |
//! | --- | --- |
//! | `TEST_GPU_START=0` | The driver fails to initialise. |
//! | `TEST_GPU_DMABUF=0` | The driver exports no dma-buf. |
//! | `TEST_GPU_PEER_MEMORY=0` | No NIC reaches memory by its address. |
//! | `TEST_GPU_IPC=0` | IPC handles cannot be made, nor descriptors of virtual memory. |
//! | `TEST_GPU_COPIES=0` | Copies and launches fail. |
//! | `TEST_GPU_KERNEL=0` | The kernel cannot be loaded. |
//! | `TEST_GPU_PIN=0` | Existing host memory cannot be pinned. |
//! | `TEST_GPU_PIN_READ_ONLY=0` | CUDA pins no read-only memory. HIP never does. |
//! | `TEST_GPU_BATCH=0` | CUDA has no batch call. HIP never has. |
//! | `TEST_GPU_CUDA_13=0` | CUDA has only the batch call of 12.8. |
//! | `TEST_GPU_VIRTUAL=0` | Only [`VirtualMemory`] makes virtual memory, and HIP is 6.3, not 7.1. |
//! | `TEST_GPU_PEER_ACCESS=0` | No GPU reaches another's memory. |
//! | `TEST_GPU_PEER_ATOMICS=0` | GPUs reach each other's memory, but without atomics, as over PCIe. |
//! | `HSA_DISABLE_FRAGMENT_ALLOCATOR=1` | HIP forgets, on a free, that memory went by dma-buf. |

mod hooks;

use std::ffi::{CStr, CString, c_int};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::process::Command;

pub use hooks::{HeldWrite, Hold, Spin, Stream, VirtualMemory};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Driver {
    Cuda,
    Hip,
}

/// What a driver has done so far in this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Count {
    Initialisations,
    /// Asynchronous copy calls. A batch call is one, and a launch is none.
    Copies,
    PinnedAllocations,
    /// IPC handles and descriptors that are open now.
    OpenImports,
    /// GPUs on which the process has done work.
    Contexts,
    DmaByDescriptor,
    DmaByAddress,
    Launches,
    /// Calls that block the host until a stream or an event is reached.
    Waits,
    /// The most blocks of a launch that has touched host memory other than its list.
    LargestHostGrid,
    PinnedBytes,
    ModuleLoads,
    /// Waits for an event that would spin.
    BusyEventWaits,
    /// Questions about whose memory an address is, or what is mapped there.
    PointerQueries,
    /// Calls to pin host memory that the process already has, even those that fail.
    HostRegistrations,
    /// What those hold pinned now.
    RegisteredBytes,
}

/// Where the counters for each GPU start, as in `model.h`.
const IMPORTS_ON: usize = 32;
const COPIES_ON: usize = 40;

/// With this in `LD_PRELOAD`, a real verbs device such as Soft-RoCE registers the stand-ins'
/// memory by both routes.
pub fn nic_library() -> PathBuf {
    Path::new(env!("OUT_DIR")).join("nic/libtest-gpu-nic.so")
}

impl Driver {
    pub fn library(self) -> PathBuf {
        let file = if self == Self::Cuda { "cuda/libcuda.so.1" } else { "hip/libamdhip64.so" };
        Path::new(env!("OUT_DIR")).join(file)
    }

    /// Makes this the installed driver of `command` and its children, with [`nic_library`].
    pub fn install(self, command: &mut Command) -> &mut Command {
        let inherited = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let folder = self.library().parent().map(Path::to_owned);
        let folders = folder.into_iter().chain(std::env::split_paths(&inherited));
        let folders = folders.filter(|folder| !folder.as_os_str().is_empty());
        command
            .env("LD_LIBRARY_PATH", std::env::join_paths(folders).unwrap())
            .env("LD_PRELOAD", nic_library())
    }

    /// Loads it into this process, without initialising it.
    pub fn load(self) {
        self.count(Count::Initialisations);
    }

    pub fn count(self, what: Count) -> u64 {
        self.counter(what as usize)
    }

    /// The imports that have ever been opened on one GPU.
    pub fn imports_on(self, gpu: usize) -> u64 {
        self.counter(IMPORTS_ON + gpu)
    }

    /// The copy calls and launches on one GPU.
    pub fn copies_on(self, gpu: usize) -> u64 {
        self.counter(COPIES_ON + gpu)
    }

    fn counter(self, what: usize) -> u64 {
        // SAFETY: the signature is the one in `model.h`.
        unsafe { self.function::<extern "C" fn(c_int) -> u64>(c"test_gpu_count")(what as c_int) }
    }

    /// Where a NIC's accesses go if it registers `len` bytes at `offset` of a dma-buf.
    pub fn dma_by_descriptor(self, fd: BorrowedFd<'_>, offset: u64, len: usize) -> Option<*mut u8> {
        type Call = extern "C" fn(c_int, u64, usize) -> *mut u8;
        // SAFETY: the signature is the one in `model.h`.
        let call = unsafe { self.function::<Call>(c"test_gpu_dma_by_descriptor") };
        Some(call(fd.as_raw_fd(), offset, len)).filter(|target| !target.is_null())
    }

    /// Where a NIC's accesses go if it registers device memory by its address. On HIP that is
    /// nowhere useful once the memory's block has been registered by dma-buf.
    pub fn dma_by_address(self, address: *mut u8, len: usize) -> Option<*mut u8> {
        type Call = extern "C" fn(usize, usize) -> *mut u8;
        // SAFETY: the signature is the one in `model.h`.
        let call = unsafe { self.function::<Call>(c"test_gpu_dma_by_address") };
        Some(call(address as usize, len)).filter(|target| !target.is_null())
    }

    /// One of the library's entry points, such as `cuMemGetHandleForAddressRange`.
    ///
    /// # Safety
    /// `F` is a pointer to a function with that entry point's signature.
    pub unsafe fn function<F: Copy>(self, name: &CStr) -> F {
        let path = CString::new(self.library().into_os_string().into_vec()).unwrap();
        // SAFETY: the library is this crate's own, and the caller vouches for `F`.
        unsafe {
            let library = libc::dlopen(path.as_ptr(), libc::RTLD_NOW);
            assert!(!library.is_null(), "cannot load {path:?}");
            let address = libc::dlsym(library, name.as_ptr());
            assert!(!address.is_null(), "{path:?} lacks {name:?}");
            std::mem::transmute_copy(&address)
        }
    }
}
