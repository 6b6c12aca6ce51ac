//! Handing the state to the program's device code. Each translation unit has its own variables, so
//! that no relocatable device code is needed.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use ferrywire::{Error, ErrorKind, Result};
use ferrywire_rocshmem::layout::Symbols;
use ferrywire_shmem::raw::lock;

use super::life::{runtime, status};
use crate::ending::{OrEnd, has_begun};

/// Sets one translation unit's device variables, and gives 0.
type Fill = unsafe extern "C" fn(*const Symbols) -> i32;

struct Modules {
    /// Each with whether it has the current symbols.
    all: Vec<(Fill, bool)>,
    /// Set while the library runs.
    symbols: Option<Symbols>,
}

static MODULES: Mutex<Modules> = Mutex::new(Modules { all: Vec::new(), symbols: None });
/// Spares the host's calls the lock.
static ANY_LATE: AtomicBool = AtomicBool::new(false);

impl Modules {
    fn fill(&mut self) -> Result<()> {
        let Some(symbols) = &self.symbols else { return Ok(()) };
        for (fill, is_filled) in self.all.iter_mut().filter(|module| !module.1) {
            // SAFETY: the function is the header's, and only reads the symbols.
            let code = unsafe { fill(symbols) };
            if code != 0 {
                let message = format!(
                    "the GPU's runtime gave error {code} for the program's device variables; was \
                     it built for this GPU?"
                );
                return Err(Error::new(ErrorKind::System, message));
            }
            *is_filled = true;
        }
        Ok(())
    }
}

pub fn fill_all(symbols: &Symbols) -> Result<()> {
    let mut modules = lock(&MODULES);
    modules.symbols = Some(*symbols);
    modules.all.iter_mut().for_each(|module| module.1 = false);
    modules.fill()
}

pub fn forget_symbols() {
    lock(&MODULES).symbols = None;
}

/// Fills those that came after the start, and that their GPU runtime did not yet know.
#[inline]
pub fn fill_late() {
    if ANY_LATE.load(Ordering::Acquire) {
        let mut modules = lock(&MODULES);
        modules.fill().or_end(&"setting up a library that was loaded after rocshmem_init");
        ANY_LATE.store(false, Ordering::Release);
    }
}

#[unsafe(no_mangle)]
extern "C" fn ferrywire_rocshmem_add_module(fill: Fill) {
    let mut modules = lock(&MODULES);
    modules.all.push((fill, false));
    ANY_LATE.store(modules.fill().is_err(), Ordering::Release);
}

/// For a library that is being unloaded, so that a later start does not call into it.
#[unsafe(no_mangle)]
extern "C" fn ferrywire_rocshmem_remove_module(fill: Fill) {
    if !has_begun() {
        lock(&MODULES).all.retain(|module| !std::ptr::fn_addr_eq(module.0, fill));
    }
}

#[unsafe(no_mangle)]
extern "C" fn ferrywire_rocshmem_symbols() -> &'static Symbols {
    runtime(&"rocshmem").symbols()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ferrywire_rocshmem_module_init(module: usize, stream: usize) -> i32 {
    let call = &"setting up a module";
    // SAFETY: as the program vouches.
    status(call, unsafe { runtime(call).fill_module(module, stream) })
}
