//! A listener in a directory, which reaches the network namespaces that an abstract name does not.
//!
//! Others may be able to list the directory and to replace its files. So a file is named by a hash
//! of the offer's secret, and the offer's name is a hash of the secret and the file's inode. The peer
//! checks that before it connects, and so shows the secret to no other socket.

use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use rustix::fs::{self, AtFlags, CWD, FileType, Mode, OFlags, Stat};
use rustix::net::SocketAddrUnix;
use sha2::{Digest, Sha256};

use super::socket::{self, Label, Name};
use ferrywire_sys::Fd;

const PREFIX: &str = "ferrywire-";
const SUFFIX: &str = ".sock";

/// A younger file may be in the middle of being bound, or be another host's on a network mount.
const STALE_AFTER: Duration = Duration::from_secs(60);

/// Removed when dropped, which is as soon as the peer has answered.
pub struct SocketFile {
    pub listener: Fd,
    /// What the offer must give as its name.
    pub name: Name,
    directory: Fd,
    file_name: String,
}

impl SocketFile {
    pub fn listen(directory: &Path, secret: Label, mode: Mode) -> io::Result<Self> {
        let (directory, file_name) = (open_directory(directory)?, file_name(secret));
        // Binding follows no link, and fails if the name is taken.
        let address = SocketAddrUnix::new(format!("{}/{file_name}", path_of(&directory)))?;
        let listener = socket::listen(&address)?;
        let mut this = Self { listener, name: Name::default(), directory, file_name };
        let (file, status) = open_socket(&this.directory, &this.file_name)?;
        if !is_own(&status) {
            return Err(io::Error::other("a new file there belongs to another user"));
        }
        fs::chmod(path_of(&file), mode)?;
        this.name = offer_name(secret, &status);
        Ok(this)
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if !self.directory.is_inherited() {
            let _ = fs::unlinkat(&self.directory, &self.file_name, AtFlags::empty());
        }
    }
}

/// Connects to the very file that the offer was made for.
pub fn connect(directory: &Path, name: Name, secret: Label) -> io::Result<Fd> {
    let (file, status) = open_socket(&open_directory(directory)?, &file_name(secret))?;
    if offer_name(secret, &status) != name {
        return Err(io::ErrorKind::NotFound.into());
    }
    socket::connect(&SocketAddrUnix::new(path_of(&file))?)
}

/// Removes the files that this user's processes left by dying in the middle of an offer.
pub fn remove_stale(path: &Path) {
    let (Ok(directory), Ok(entries)) = (open_directory(path), std::fs::read_dir(path)) else {
        return;
    };
    for name in entries.flatten().filter_map(|entry| entry.file_name().into_string().ok()) {
        if is_file_name(&name) && is_stale(&directory, &name).unwrap_or(false) {
            let _ = fs::unlinkat(&directory, &name, AtFlags::empty());
        }
    }
}

fn is_stale(directory: &Fd, name: &str) -> io::Result<bool> {
    let (file, status) = open_socket(directory, name)?;
    let made = Duration::from_secs(status.st_mtime.try_into().unwrap_or(0));
    let age = UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(made);
    Ok(is_own(&status)
        && age > STALE_AFTER
        && socket::is_abandoned(&SocketAddrUnix::new(path_of(&file))?))
}

fn is_own(status: &Stat) -> bool {
    status.st_uid == rustix::process::geteuid().as_raw()
}

fn open_directory(path: &Path) -> io::Result<Fd> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    Fd::open(|| Ok(fs::openat(CWD, path, flags, Mode::empty())?))
}

/// Holds on to the file, so that what was checked is what is used. A link is not a socket.
fn open_socket(directory: &Fd, name: &str) -> io::Result<(Fd, Stat)> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let file = Fd::open(|| Ok(fs::openat(directory, name, flags, Mode::empty())?))?;
    let status = fs::fstat(&file)?;
    match FileType::from_raw_mode(status.st_mode) {
        FileType::Socket => Ok((file, status)),
        _ => Err(io::ErrorKind::NotFound.into()),
    }
}

/// A path that fits the 108 bytes of a socket's address, however long the real one is.
fn path_of(file: &Fd) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

fn file_name(secret: Label) -> String {
    format!("{PREFIX}{:032x}{SUFFIX}", u128::from_be_bytes(hash(&[b"file", &secret])))
}

fn is_file_name(name: &str) -> bool {
    let digits = name.strip_prefix(PREFIX).and_then(|rest| rest.strip_suffix(SUFFIX));
    digits.is_some_and(|it| it.len() == 32 && it.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

fn offer_name(secret: Label, file: &Stat) -> Name {
    hash(&[b"name", &secret, &file.st_dev.to_le_bytes(), &file.st_ino.to_le_bytes()])
}

fn hash(parts: &[&[u8]]) -> [u8; 16] {
    let digest = Sha256::digest(parts.concat());
    std::array::from_fn(|index| digest[index])
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Engines of different releases must look for the same file.
    #[test]
    fn names_keep_their_bytes() {
        assert_eq!(file_name([7; 16]), "ferrywire-363d67222e3d063d11061371b9f0934d.sock");
        let mut file = fs::stat("/").unwrap();
        (file.st_dev, file.st_ino) = (1, 2);
        assert_eq!(
            u128::from_be_bytes(offer_name([7; 16], &file)),
            0x1b4e3f22cc73b711065d2fc3fb63d56e
        );
    }
}
