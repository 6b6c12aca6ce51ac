//! Whether a socket is to be encrypted.

use crate::error::{Error, ErrorKind, Result};

/// In the flags of every release but the first.
const KNOWS_ENCRYPTION: u32 = 2;
const ENCRYPTS: u32 = 4;

/// Names a host: one network namespace of one running kernel.
///
/// Addresses do not show that a socket stays within a host, as a forwarded port is loopback at both
/// ends. So an end whose socket looks local names its place, and the two must be equal.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Place(pub [u8; 16]);

/// One end's part in the choice.
#[derive(Clone, Copy)]
pub(crate) struct Privacy {
    /// The setting `encrypt`.
    pub encrypts: bool,
    /// `None` if the socket is to count as one between hosts.
    pub place: Option<Place>,
}

impl Privacy {
    pub(super) fn flags(self) -> u32 {
        KNOWS_ENCRYPTION | if self.encrypts { ENCRYPTS } else { 0 }
    }

    /// Whether the other end is in this place, given the flags and the place in its opening.
    pub(super) fn is_shared(self, flags: u32, place: Place) -> bool {
        // The first release names no place, so this end's view has to do.
        self.place.is_some_and(|ours| flags & KNOWS_ENCRYPTION == 0 || ours == place)
    }

    /// Whether to encrypt, given the same.
    pub(super) fn agree(self, flags: u32, place: Place) -> Result<bool> {
        let is_first_release = flags & KNOWS_ENCRYPTION == 0;
        if self.is_shared(flags, place) {
            return Ok(false);
        }
        let message = match (self.encrypts, flags & ENCRYPTS != 0) {
            (true, true) => return Ok(true),
            (false, false) => return Ok(false),
            (true, false) if is_first_release => FIRST_RELEASE,
            (true, false) => {
                "this engine encrypts between hosts, and it has encryption turned off; give both \
                 ends the same encrypt setting (FERRYWIRE_ENCRYPT)"
            }
            (false, true) => {
                "it encrypts between hosts, and this engine has encryption turned off; give both \
                 ends the same encrypt setting (FERRYWIRE_ENCRYPT)"
            }
        };
        Err(Error::new(ErrorKind::Unsupported, message))
    }
}

/// It is read at both ends.
pub(super) const FIRST_RELEASE: &str = "one of the two engines is of an older release, which \
    cannot encrypt, and the other encrypts between hosts; upgrade the older, or set encrypt=False \
    (FERRYWIRE_ENCRYPT=0) at the newer to talk in clear";
