//! Why a region could not be copied.

use ferrywire_transport as transport;

use crate::wire::frame::Refusal;

#[derive(Clone)]
pub(crate) enum CopyFailure {
    /// The region was closed first.
    Closed,
    /// Its GPU or its file failed, or memory ran out.
    Failed(transport::Error),
}

impl CopyFailure {
    /// What a peer is told. The wire carries no words, so the cause is logged here.
    #[cold]
    pub fn into_refusal(self) -> Refusal {
        let Self::Failed(cause) = self else { return Refusal::Closed };
        tracing::error!("a region cannot be copied: {cause}");
        Refusal::CopyFailed
    }
}

impl From<transport::Error> for CopyFailure {
    fn from(cause: transport::Error) -> Self {
        Self::Failed(cause)
    }
}
