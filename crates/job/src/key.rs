//! The user's key file, from which ranks on different hosts derive one token without sending it.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use ferrywire::{Error, ErrorKind, Result, random_token};

const NAME: &str = ".ferrywire-job-key";
const DIGITS: usize = 64;

/// What to do about ranks that cannot prove themselves to each other.
pub const ADVICE: &str = "ranks on different hosts need the same ~/.ferrywire-job-key, as in a \
    shared home, or the same FERRYWIRE_TOKEN; FERRYWIRE_INSECURE=1 admits anyone instead";

pub fn refusal(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::AccessDenied, format!("{cause}; {ADVICE}"))
}

/// This user's key, which is made on first use.
pub fn load() -> Result<String> {
    let home = std::env::home_dir().filter(|home| home.is_absolute());
    let path = home.ok_or_else(|| refusal("this user has no home (HOME)"))?.join(NAME);
    read_or_make(&path).map_err(|cause| refusal(format!("cannot use {path:?}: {cause}")))
}

/// A secret for one `purpose`, which tells nothing of `secret` or of other purposes' secrets.
pub fn derive(secret: &str, purpose: &str) -> Result<String> {
    let mac = Hmac::<Sha256>::new_from_slice(secret.as_bytes())
        .map_err(|cause| Error::system("cannot use the key", cause))?;
    Ok(hex(&mac.chain_update(purpose).finalize().into_bytes()[..16]))
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn read_or_make(path: &Path) -> io::Result<String> {
    match read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            make(path).and_then(|()| read(path))
        }
        outcome => outcome,
    }
}

fn read(path: &Path) -> io::Result<String> {
    // In a home that others can write, a link or a pipe may be waiting under the name.
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let file = OpenOptions::new().read(true).custom_flags(flags).open(path)?;
    let about = file.metadata()?;
    if about.uid() != rustix::process::geteuid().as_raw() {
        return Err(io::Error::other("it belongs to another user"));
    }
    if about.mode() & 0o077 != 0 {
        return Err(io::Error::other("it is open to other users, so delete it to get a new one"));
    }
    let mut text = String::new();
    file.take(2 * DIGITS as u64).read_to_string(&mut text)?;
    let key = text.trim();
    if key.len() != DIGITS || !key.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return Err(io::Error::other("it holds no key, so delete it to get a new one"));
    }
    Ok(key.into())
}

/// Ranks race here, on many hosts. A link is made whole or not at all, on NFS too, and never
/// replaces the winner's.
fn make(path: &Path) -> io::Result<()> {
    let random = || random_token().map_err(io::Error::other);
    let key = format!("{}{}\n", random()?, random()?);
    let draft = path.with_file_name(format!("{NAME}.{}", random()?));
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
    let linked = (file.write_all(key.as_bytes()))
        .and_then(|()| file.sync_all())
        .and_then(|()| fs::hard_link(&draft, path));
    drop(file);
    fs::remove_file(&draft)?;
    match linked {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        outcome => outcome,
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn racing_ranks_get_one_private_key_and_leave_nothing_else() {
        let home = tempfile::tempdir().unwrap();
        let path = home.path().join(NAME);
        let start = std::sync::Barrier::new(8);
        let keys = std::thread::scope(|scope| {
            let race = || {
                start.wait();
                read_or_make(&path).unwrap()
            };
            [(); 8].map(|()| scope.spawn(race)).map(|rank| rank.join().unwrap())
        });
        assert!(keys.iter().all(|key| *key == keys[0]));
        assert_eq!(path.metadata().unwrap().mode() & 0o777, 0o600);
        assert_eq!(home.path().read_dir().unwrap().count(), 1);
    }

    #[test]
    fn a_key_that_others_may_know_is_refused() {
        let home = tempfile::tempdir().unwrap();
        let [path, link] = [NAME, "link"].map(|name| home.path().join(name));
        read_or_make(&path).unwrap();
        std::os::unix::fs::symlink(&path, &link).unwrap();
        assert!(read_or_make(&link).is_err());

        fs::write(&path, "secret").unwrap();
        assert!(read_or_make(&path).unwrap_err().to_string().contains("holds no key"));
        fs::set_permissions(&path, fs::Permissions::from_mode(0o640)).unwrap();
        assert!(read_or_make(&path).unwrap_err().to_string().contains("open to other users"));
    }
}
