//! Shutting out a peer by its label, which the MORI-IO drop-in needs.

use ferrywire_sys::sync::lock;

use super::{Engine, Peer};
use crate::error::Result;

impl Engine {
    /// Refuses new connections with this label, and gives the inbound ones that have it. Those that
    /// have ended are among them, as a copy of theirs may still land until they are closed.
    #[doc(hidden)]
    pub fn fence(&self, label: &[u8]) -> Result<Vec<Peer>> {
        self.node.check_open()?;
        lock(&self.node.fenced).insert(label.to_vec());
        let live = self.node.peers();
        let all = live.iter().cloned().chain(self.node.departed_peers()).map(Peer::new);
        Ok(all.filter(|peer| peer.is_inbound() && peer.label() == label).collect())
    }

    /// Admits the label again, and tells whether it was fenced.
    #[doc(hidden)]
    pub fn unfence(&self, label: &[u8]) -> Result<bool> {
        self.node.check_open()?;
        Ok(lock(&self.node.fenced).remove(label))
    }
}
