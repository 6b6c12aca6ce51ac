//! NCCL's files of variables, read as NCCL reads them.
//!
//! NCCL takes each line as bytes, splits it at the first `=`, trims nothing, and sets the variable
//! unless it is set already. So the environment wins, then the user's file, then the first line.

use std::collections::BTreeMap;
use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::{Environment, Grammar, Typed, find};

/// NCCL cuts a longer value short.
const MAX_VALUE: usize = 1023;
const MAX_FILE: u64 = 64 << 20;

#[derive(Default)]
pub struct NcclConf {
    entries: BTreeMap<String, Typed>,
    /// Files that cannot be read, and lines that NCCL does not take as they were meant.
    pub warnings: Vec<String>,
    /// Lines that an earlier one overrides.
    pub repeats: Vec<String>,
}

impl NcclConf {
    /// `NCCL_CONF_FILE` or else `~/.nccl.conf`, and then `/etc/nccl.conf`.
    pub fn of_this_host() -> Self {
        let mut this = Self::of_named_file();
        let own = home().filter(|_| named_file().is_none()).map(|home| home.join(".nccl.conf"));
        for file in own.into_iter().chain(["/etc/nccl.conf".into()]) {
            if !matches!(file.try_exists(), Ok(false)) {
                this.add_file(&file);
            }
        }
        this
    }

    /// `NCCL_CONF_FILE` alone.
    pub fn of_named_file() -> Self {
        let mut this = Self::default();
        named_file().inspect(|file| this.add_file(file));
        this
    }

    /// The process's environment, as NCCL would leave it.
    pub fn environment(&self) -> Environment {
        Environment::of_process_over(self.entries.clone())
    }

    pub fn add_file(&mut self, file: &Path) {
        let name = file.display();
        match read(file) {
            Ok(bytes) => {
                if bytes.contains(&0) {
                    let cause =
                        "has NUL bytes, as UTF-16 does; NCCL reads each line up to the first";
                    self.warnings.push(format!("{name} {cause}"));
                }
                for (line, number) in bytes.split(|&byte| byte == b'\n').zip(1..) {
                    self.add_line(line, || format!("{name}:{number}"));
                }
            }
            Err(cause) => {
                self.warnings.push(format!("{name} cannot be read, so NCCL ignores it: {cause}"));
            }
        }
    }

    fn add_line(&mut self, line: &[u8], place: impl Fn() -> String) {
        let line = line.split(|&byte| byte == 0).next().unwrap_or_default();
        let Some(equals) = line.iter().position(|&byte| byte == b'=') else { return };
        let name = String::from_utf8_lossy(&line[..equals]);
        let value = &line[equals + 1..];
        let text = String::from_utf8_lossy(&value[..value.len().min(MAX_VALUE)]).into_owned();
        let is_plain = |c: char| c.is_ascii_alphanumeric() || c == '_';
        if !name.chars().all(is_plain) {
            if name.contains("NCCL_") && !name.contains('#') {
                let cause = "NCCL takes all before the = as the name";
                self.warnings.push(format!("{} has no effect: {cause}, here {name:?}", place()));
            }
            return;
        }
        if let Some(first) = self.entries.get(&*name) {
            if first.text != text {
                self.repeats.push(format!(
                    "{} has no effect, as {} comes first",
                    place(),
                    first.source
                ));
            }
            return;
        }
        let source = format!("{name} in {}", place());
        let is_word = |row: &super::Variable| !matches!(row.grammar, Grammar::Number(..));
        if text.ends_with('\r') && name.starts_with("NCCL_") && find(&name).is_some_and(is_word) {
            let cause = "ferrywire drops it, but NCCL takes it as part of the value";
            self.warnings.push(format!("{source} ends in a carriage return: {cause}"));
        }
        self.entries.insert(name.into_owned(), Typed { source, text });
    }
}

fn read(file: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if File::open(file)?.take(MAX_FILE).read_to_end(&mut bytes)? as u64 == MAX_FILE {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    Ok(bytes)
}

/// Untrimmed, since it is NCCL that opens it.
fn named_file() -> Option<PathBuf> {
    std::env::var_os("NCCL_CONF_FILE").filter(|path| !path.is_empty()).map(PathBuf::from)
}

/// NCCL asks the user database, whatever `HOME` says.
fn home() -> Option<PathBuf> {
    let mut strings = vec![0; 16 << 10];
    let mut found = std::ptr::null_mut();
    // SAFETY: zeroes are a valid record, which the call fills with C strings in `strings`.
    unsafe {
        let mut user: libc::passwd = std::mem::zeroed();
        libc::getpwuid_r(
            libc::getuid(),
            &mut user,
            strings.as_mut_ptr(),
            strings.len(),
            &mut found,
        );
        (!found.is_null()).then(|| OsStr::from_bytes(CStr::from_ptr(user.pw_dir).to_bytes()).into())
    }
}
