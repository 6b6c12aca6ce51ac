//! Places in a session's tables.

/// Where a rail is kept, in its session and in its connection alike. A later rail may reuse it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RailIndex(pub usize);

/// Where a running operation is kept. A later operation may reuse it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OperationIndex(pub(super) usize);
