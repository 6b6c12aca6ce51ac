//! The directory in which containers meet: which it is, and what happens if it cannot be used.

use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::Mode;

use super::socket::{Label, Name};
use super::socket_file::{self, SocketFile};
use crate::{Error, ErrorKind, Options, Result};
use ferrywire_sys::Fd;

/// Every container has one, and those that share an IPC namespace share it.
const DEFAULT: &str = "/dev/shm";

/// What the setting `socket_dir` asks for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum SocketDir {
    /// `/dev/shm`, if that can be used.
    #[default]
    Automatic,
    Named(PathBuf),
    Off,
}

pub struct Directory {
    path: PathBuf,
    is_named: bool,
    file_mode: Mode,
}

impl Directory {
    /// A named directory is tried at once, so that a mistake does not just mean a slower transport.
    pub fn open(options: &Options) -> Result<Option<Self>> {
        let (path, is_named) = match &options.socket_dir {
            SocketDir::Automatic => (Path::new(DEFAULT), false),
            SocketDir::Named(path) => (path.as_path(), true),
            SocketDir::Off => return Ok(None),
        };
        let unusable = |cause: io::Error| {
            let setting = options.sources.name("socket_dir");
            let message = format!(
                "the setting {setting} is {path:?}, where no socket can be made: {cause}; it takes \
                 a directory that this user can write, or off"
            );
            Error::new(ErrorKind::Setting, message)
        };
        // With a token the peer may be any user, and the offer's secret keeps out the rest.
        let file_mode = Mode::from_raw_mode(if options.own_user_only { 0o600 } else { 0o666 });
        // The program may change its working directory later.
        let path = std::path::absolute(path).map_err(unusable)?;
        socket_file::remove_stale(&path);
        if is_named {
            SocketFile::listen(&path, ferrywire_sys::random()?, file_mode).map_err(unusable)?;
        }
        Ok(Some(Self { path, is_named, file_mode }))
    }

    /// A failure is no error, as peers in this network namespace need no file.
    pub fn listen(&self, secret: Label) -> Option<SocketFile> {
        let path = &self.path;
        match SocketFile::listen(path, secret, self.file_mode) {
            Ok(file) => return Some(file),
            Err(cause) if self.is_named => {
                tracing::warn!("no socket for other containers can be made in {path:?}: {cause}");
            }
            Err(cause) => tracing::debug!("no socket can be made in {path:?}: {cause}"),
        }
        None
    }

    pub fn connect(&self, name: Name, secret: Label) -> io::Result<Fd> {
        socket_file::connect(&self.path, name, secret)
    }
}
