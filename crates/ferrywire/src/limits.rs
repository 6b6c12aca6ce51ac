//! The limits that users can meet.

/// The most bytes in a notification.
pub const MAX_NOTIFICATION: usize = 1 << 20;

/// The most bytes in a region's name.
pub const MAX_NAME: usize = 255;

/// The most bytes in a connection's label.
pub const MAX_LABEL: usize = 1024;

/// The most memory that running operations take: their records, block lists and copied payloads.
pub const QUEUED_LIMIT: usize = 1 << 30;

/// The most memory that messages take while they wait for a receive.
pub const UNMATCHED_LIMIT: usize = 256 << 20;

/// The most memory that unread notifications take, from all peers, departed ones too.
pub const UNREAD_LIMIT: usize = 256 << 20;

/// The most memory that is kept, and pinned, for copies between streams and GPUs or files.
pub const STAGING_LIMIT: usize = 64 << 20;

/// How much staged payload shares one driver call.
pub const STAGED_BATCH: u64 = 4 << 20;

/// The most GPU memory in an engine's buffers for packed transfers, and in one of them.
pub const GPU_BUFFER_LIMIT: u64 = 1 << 30;
pub const LARGEST_GPU_BUFFER: u64 = 128 << 20;
/// Drivers share GPU memory in blocks of this size.
pub const SMALLEST_GPU_BUFFER: u64 = 2 << 20;

/// The size of a buffer through which a file's bytes go to or from a peer.
pub const FILE_BUFFER: u64 = SMALLEST_GPU_BUFFER;

/// The most dimensions of a tensor, and the most bytes in the description of a set of them.
pub const MAX_AXES: usize = 64;
pub const MAX_DESCRIPTION: u64 = 64 << 20;

/// The most peer events that wait for one reader.
pub const EVENT_LIMIT: usize = 4096;
