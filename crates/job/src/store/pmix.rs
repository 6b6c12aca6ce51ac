//! PMIx, as Open MPI's `mpirun` and `srun --mpi=pmix` serve it, through `libpmix` loaded at run time.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::mpsc;

use ferrywire_host::variables::Environment;

use super::{ARRIVALS, Channel, Server, Store, unpublished};
use crate::Deadline;
use ferrywire::{Error, ErrorKind, Result};

const RANK_WILDCARD: u32 = u32::MAX - 1;
const SCOPE_GLOBAL: u8 = 3;
const TYPE_BOOL: u16 = 1;
const TYPE_STRING: u16 = 3;
const TYPE_UINT32: u16 = 14;

#[repr(C)]
#[derive(Clone, Copy)]
struct Process {
    namespace: [u8; 256],
    rank: u32,
}

#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    flag: bool,
    string: *const c_char,
    uint32: u32,
    whole: [u64; 3],
}

#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

#[derive(Clone, Copy)]
pub struct Library {
    init: unsafe extern "C" fn(*mut Process, *const Info, usize) -> c_int,
    finalize: unsafe extern "C" fn(*const Info, usize) -> c_int,
    abort: unsafe extern "C" fn(c_int, *const c_char, *const Process, usize) -> c_int,
    put: unsafe extern "C" fn(u8, *const c_char, *mut Value) -> c_int,
    commit: unsafe extern "C" fn() -> c_int,
    fence: unsafe extern "C" fn(*const Process, usize, *const Info, usize) -> c_int,
    get: unsafe extern "C" fn(
        *const Process,
        *const c_char,
        *const Info,
        usize,
        *mut *mut Value,
    ) -> c_int,
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
}

impl Library {
    fn check(&self, call: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: the library returns a static string for any status.
        let cause = unsafe { CStr::from_ptr((self.error_string)(status)) }.to_string_lossy();
        Err(Error::new(ErrorKind::PeerLost, format!("{call} failed: {cause}")))
    }
}

pub struct Pmix {
    library: Library,
    me: Process,
    size: usize,
    server: Server,
}

impl Pmix {
    pub fn load() -> Result<Library> {
        const REMEDY: &str =
            "set FERRYWIRE_PMIX_LIBRARY to its path, or FERRYWIRE_JOB_ROOT to do without";
        let name = Environment::of_process().text("FERRYWIRE_PMIX_LIBRARY");
        let name = name.unwrap_or_else(|| "libpmix.so.2".into());
        // SAFETY: libpmix is safe to load, and the signatures are those of pmix.h.
        let loaded = (|| unsafe {
            let file = ferrywire_sys::library::Library::load_global(name, REMEDY)?;
            Ok(Library {
                init: file.function("PMIx_Init")?,
                finalize: file.function("PMIx_Finalize")?,
                abort: file.function("PMIx_Abort")?,
                put: file.function("PMIx_Put")?,
                commit: file.function("PMIx_Commit")?,
                fence: file.function("PMIx_Fence")?,
                get: file.function("PMIx_Get")?,
                error_string: file.function("PMIx_Error_string")?,
            })
        })();
        loaded.map_err(|error: ferrywire_sys::Error| {
            let cause = error.to_string();
            let message = format!(
                "the launcher speaks PMIx, but its library is unusable: {}",
                cause.escape_debug()
            );
            Error::new(ErrorKind::Unsupported, message)
        })
    }

    pub fn open(library: Library, server: Server) -> Result<Self> {
        let mut me = Process { namespace: [0; 256], rank: 0 };
        // SAFETY: `me` is a whole pmix_proc_t, and no directives are passed.
        library.check("PMIx_Init", unsafe { (library.init)(&mut me, null(), 0) })?;
        let mut pmix = Self { library, me, size: 0, server };
        let size = pmix.fetch(RANK_WILDCARD, c"pmix.job.size")?.and_then(|text| text.parse().ok());
        pmix.size = size.ok_or_else(|| crate::invalid("the PMIx server states no job size"))?;
        Ok(pmix)
    }

    /// A string or a number, as text.
    fn fetch(&self, rank: u32, key: &CStr) -> Result<Option<String>> {
        let owner = Process { rank, ..self.me };
        let mut value = null_mut();
        // SAFETY: every pointer outlives the call.
        let status = unsafe { (self.library.get)(&owner, key.as_ptr(), null(), 0, &mut value) };
        self.library.check("PMIx_Get", status)?;
        // SAFETY: on success the value and its string come from malloc and are the caller's;
        // `kind` says which field of the union is set.
        unsafe {
            let text = match value.as_ref() {
                Some(Value { kind: TYPE_UINT32, data }) => Some(data.uint32.to_string()),
                Some(Value { kind: TYPE_STRING, data }) if !data.string.is_null() => {
                    let text = CStr::from_ptr(data.string).to_string_lossy().into_owned();
                    libc::free(data.string as *mut c_void);
                    Some(text)
                }
                _ => None,
            };
            libc::free(value.cast());
            Ok(text)
        }
    }

    /// On a thread of its own, since not every server honours a timeout.
    fn fence(&self, deadline: Deadline) -> Result<()> {
        let library = self.library;
        let everyone = Process { rank: RANK_WILDCARD, ..self.me };
        let (done, outcome) = mpsc::channel();
        let fence = move || {
            let value = Value { kind: TYPE_BOOL, data: Data { whole: [0; 3] } };
            let mut collect = Info { key: [0; 512], flags: 0, value };
            collect.key[..12].copy_from_slice(b"pmix.collect");
            collect.value.data.flag = true;
            // SAFETY: one process and one directive, both alive during the call.
            let _ = done.send(unsafe { (library.fence)(&everyone, 1, &collect, 1) });
        };
        (std::thread::Builder::new().spawn(fence))
            .map_err(|error| Error::new(ErrorKind::System, format!("no thread: {error}")))?;
        let status = outcome.recv_timeout(deadline.left().unwrap_or(std::time::Duration::MAX));
        library.check("PMIx_Fence", status.map_err(|_| deadline.missed(ARRIVALS))?)
    }
}

impl Store for Pmix {
    fn name(&self) -> &'static str {
        "PMIx"
    }

    fn place(&self) -> (usize, usize) {
        (self.me.rank as usize, self.size)
    }

    fn channel(&self) -> Channel {
        Channel::Open
    }

    fn publish(&mut self, key: &str, value: &str, deadline: Deadline) -> Result<()> {
        let key = c_string(&format!("ferrywire.{key}"));
        let text = c_string(value);
        let mut value = Value { kind: TYPE_STRING, data: Data { string: text.as_ptr() } };
        let library = self.library;
        // SAFETY: the library copies the key and the value.
        let status = unsafe { (library.put)(SCOPE_GLOBAL, key.as_ptr(), &mut value) };
        library.check("PMIx_Put", status)?;
        // SAFETY: the client is initialised.
        library.check("PMIx_Commit", unsafe { (library.commit)() })?;
        self.fence(deadline)
    }

    fn get(&mut self, rank: usize, key: &str, _: Deadline) -> Result<String> {
        let value = self.fetch(rank as u32, &c_string(&format!("ferrywire.{key}")))?;
        value.ok_or_else(|| unpublished(rank, key))
    }

    fn takes_abort(&self) -> bool {
        self.server == Server::Other
    }

    fn abort(&mut self, status: i32, reason: &str) {
        // SAFETY: the message outlives the call; no list of processes means the whole job.
        unsafe { (self.library.abort)(status, c_string(reason).as_ptr(), null(), 0) };
    }

    fn finish(&mut self) {
        // SAFETY: this pairs with the PMIx_Init of `open`; no directives are passed.
        unsafe { (self.library.finalize)(null(), 0) };
    }
}

fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', " ")).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use ferrywire_test_support::{constants, fields, headers};

    use super::*;

    #[test]
    fn the_bindings_match_the_installed_header() {
        let flags = Command::new("pkg-config").args(["--cflags", "pmix"]).output();
        let Some(flags) = flags.ok().filter(|flags| flags.status.success()) else {
            return ferrywire_test_support::skip("pkg-config and PMIx's headers");
        };
        let checks = [
            fields! { "pmix_";
                Process as "proc_t" [==] { rank }
                Value as "value_t" [==] { data }
                Info as "info_t" [==] { value }
            },
            constants! {;
                "PMIX_RANK_WILDCARD" = RANK_WILDCARD,
                "PMIX_GLOBAL" = SCOPE_GLOBAL,
                "PMIX_BOOL" = TYPE_BOOL,
                "PMIX_STRING" = TYPE_STRING,
                "PMIX_UINT32" = TYPE_UINT32,
            },
        ];
        let flags = String::from_utf8_lossy(&flags.stdout);
        let flags: Vec<_> = flags.split_whitespace().collect();
        headers::check("libpmix-dev", &["pmix.h"], &flags, &checks.concat());
    }
}
