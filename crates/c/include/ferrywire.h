// ferrywire: remote reads and writes over shared memory, TCP and RDMA.
// Generated from the library's source; do not edit.
//
// - A call that can fail gives a ferrywire_status, and ferrywire_last_error() tells the rest.
// - A call that makes a handle stores it through its last argument, or NULL if it fails. Free each
//   handle once, in any order. Freeing NULL does nothing.
// - Any thread may use any handle, until it is freed.
// - A NULL where a value is needed gives FERRYWIRE_INVALID. Calls with no status give NULL or 0.
// - Strings are UTF-8. Strings and arrays that you pass are needed only during the call.
// - A timeout is in seconds: 0 polls, and FERRYWIRE_FOREVER has no limit.

#ifndef FERRYWIRE_H
#define FERRYWIRE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// A timeout with no limit.
#define FERRYWIRE_FOREVER -1.0

// The bytes in a lease's id.
#define FERRYWIRE_LEASE_ID_SIZE 16

// What went wrong, for a program to act on.
typedef enum {
    FERRYWIRE_OK = 0,
    // An argument or setting is wrong in itself. Nothing was moved.
    FERRYWIRE_INVALID = 1,
    // The peer exited, fell silent, closed the connection or could not be reached.
    FERRYWIRE_PEER_LOST = 2,
    // The token does not match, or the region does not allow this.
    FERRYWIRE_ACCESS_DENIED = 3,
    // The transfer was cancelled, and nothing more of it lands on either side.
    FERRYWIRE_CANCELLED = 4,
    // The engine, the peer, the lease or a region is closed, or belongs to the parent process.
    FERRYWIRE_CLOSED = 5,
    // The peer has no region of that name.
    FERRYWIRE_NOT_FOUND = 6,
    // The two ends share no transport or version, or the feature is switched off.
    FERRYWIRE_UNSUPPORTED = 7,
    // The call stopped waiting. What it waited for is still running, or a close is not complete.
    FERRYWIRE_TIMEOUT = 8,
    // The system refused something: memory, locked memory, a port, a device.
    FERRYWIRE_SYSTEM = 9,
    // The engine's queues are at their limit. Wait for earlier transfers, and submit again.
    FERRYWIRE_QUEUE_FULL = 10,
    // A bug in ferrywire.
    FERRYWIRE_INTERNAL = 11,
} ferrywire_status;

// Why a call failed, where its status leaves that open.
typedef enum {
    FERRYWIRE_CAUSE_NONE = 0,
    // The peer's program closed the connection or its engine.
    FERRYWIRE_CAUSE_PEER_CLOSED = 1,
    // The peer's engine gave this one up.
    FERRYWIRE_CAUSE_PEER_GAVE_UP = 2,
    // The peer's sockets closed without a goodbye, as when its process is killed.
    FERRYWIRE_CAUSE_HUNG_UP = 3,
    // The peer has not answered for the engine's timeout: it is frozen or cut off.
    FERRYWIRE_CAUSE_SILENT = 4,
    // Every path to the peer has failed.
    FERRYWIRE_CAUSE_NO_PATH = 5,
    // The peer sent something that the protocol forbids.
    FERRYWIRE_CAUSE_PROTOCOL = 6,
    // The host's name could not be resolved.
    FERRYWIRE_CAUSE_UNRESOLVED = 7,
    // No connection could be made to the address.
    FERRYWIRE_CAUSE_UNREACHABLE = 8,
    // A peer is stopped inside a copy. Do not reuse the memory until a close has succeeded.
    FERRYWIRE_CAUSE_MEMORY_BUSY = 9,
    // A bug in ferrywire.
    FERRYWIRE_CAUSE_BUG = 10,
} ferrywire_cause;

// One process's end of any number of connections.
typedef struct ferrywire_engine ferrywire_engine;

// An owner's permission for one transfer by a peer, which it can take back.
typedef struct ferrywire_lease ferrywire_lease;

// Up to 1 MiB from a peer, sent alone or behind a transfer's data.
typedef struct ferrywire_notification ferrywire_notification;

// A connection to another engine. Either end may start transfers.
typedef struct ferrywire_peer ferrywire_peer;

// Gives the ends of transfers and leases, notifications, and peers that come and go.
typedef struct ferrywire_queue ferrywire_queue;

// Host or GPU memory that transfers start from or land in, and that peers find by name.
typedef struct ferrywire_region ferrywire_region;

// A peer's region. It is good for that connection alone.
typedef struct ferrywire_remote ferrywire_remote;

// A write, read or notification that has been submitted.
typedef struct ferrywire_transfer ferrywire_transfer;

// A failure, in words and as data.
typedef struct {
    ferrywire_status status;
    ferrywire_cause cause;
    // The system's errno, or 0.
    int os_error;
    // Never NULL.
    const char *message;
    // The address of the peer that it concerns, or NULL.
    const char *peer;
} ferrywire_error;

// A setting, such as {"listen", "0.0.0.0:7000"}, with the value that its variable would have.
typedef struct {
    const char *name;
    const char *value;
} ferrywire_setting;

// What peers may do to a region.
typedef int ferrywire_access;

// What has passed on a connection. Times are in seconds.
typedef struct {
    uint64_t bytes_written;
    uint64_t bytes_read;
    // What this engine's CPU moved for the peer.
    uint64_t bytes_served;
    uint64_t transfers;
    uint64_t failures;
    uint64_t in_flight;
    uint64_t failovers;
    // The age of the oldest running transfer, or 0.
    double oldest;
    // What half and 99% of the transfers took at most, to a factor of 2, or 0.
    double latency_p50;
    double latency_p99;
} ferrywire_stats;

// One contiguous piece of a transfer: its offset in each region, and its length, in bytes.
typedef struct {
    uint64_t local;
    uint64_t remote;
    uint64_t length;
} ferrywire_block;

// The blocks of a transfer that lie in one pair of regions.
typedef struct {
    const ferrywire_region *local;
    const ferrywire_remote *remote;
    const ferrywire_block *blocks;
    size_t count;
} ferrywire_batch;

// How a transfer starts and ends. Zeros are the defaults, as is NULL for the whole.
typedef struct {
    // If not NULL, the peer gets these bytes as a notification once every block has landed.
    const void *notify;
    size_t notify_length;
    // If not NULL, the id of the peer's lease that the transfer uses.
    const uint8_t *lease;
    // A cudaStream_t or hipStream_t. A transfer of local GPU memory starts after the work that is
    // queued there, with no wait on the host. NULL is the default stream.
    void *stream;
    // It waits for no stream.
    bool ignore_stream;
} ferrywire_options;

// Something that a queue was waiting for.
typedef struct {
    // What it was added with.
    uint64_t key;
    // If it is not FERRYWIRE_OK, ferrywire_last_error() tells the rest.
    ferrywire_status status;
    // What a transfer, or a lease's, has moved.
    uint64_t bytes;
    // A notification, for you to free, or NULL.
    ferrywire_notification *notification;
    // A peer that has connected or, with a failure, has gone. It is for you to free, or NULL.
    ferrywire_peer *peer;
} ferrywire_completion;

// Takes one line of the log, with its syslog level: 3 error, 4 warning, 6 info or 7 debug. Any
// thread may call it, also under the engine's locks, so it must not call ferrywire or throw.
typedef void (*ferrywire_logger)(void *context, int level, const char *line);

// Peers neither find nor reach it: it is only the local side of transfers.
#define FERRYWIRE_LOCAL 0

// Peers only read it.
#define FERRYWIRE_READ_ONLY 1

// Peers read and write it.
#define FERRYWIRE_READ_WRITE 2

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// This thread's last failure. Its strings last until the thread's next one.
ferrywire_error ferrywire_last_error(void);

// The library's version, such as "0.1.0".
const char *ferrywire_version(void);

// Starts an engine. Other settings come from their FERRYWIRE_* variables, or have their defaults.
ferrywire_status ferrywire_engine_new(const ferrywire_setting *settings,
                                      size_t count,
                                      ferrywire_engine **result);

// What peers connect to. It lasts as long as the handle.
const char *ferrywire_engine_address(const ferrywire_engine *engine);

// Waits until every transfer that this engine has started has ended.
ferrywire_status ferrywire_engine_drain(const ferrywire_engine *engine, double timeout);

// Closes every peer, region and lease. Transfers and waiting calls end with FERRYWIRE_CLOSED.
ferrywire_status ferrywire_engine_close(const ferrywire_engine *engine);

// Closes the engine if it is open, and frees the handle.
void ferrywire_engine_free(ferrywire_engine *engine);

// Makes a region of the program's own host or GPU memory, which must stay valid until the region
// is closed. A NULL name gives it one that peers cannot guess.
ferrywire_status ferrywire_register(const ferrywire_engine *engine,
                                    const char *name,
                                    void *address,
                                    uint64_t length,
                                    ferrywire_access access,
                                    ferrywire_region **result);

// Makes a region of new, zeroed host memory. This kind is the fastest: peers on this host map it.
ferrywire_status ferrywire_allocate(const ferrywire_engine *engine,
                                    const char *name,
                                    uint64_t length,
                                    ferrywire_access access,
                                    ferrywire_region **result);

// As ferrywire_allocate, on the GPU with this number.
ferrywire_status ferrywire_allocate_on_gpu(const ferrywire_engine *engine,
                                           const char *name,
                                           uint64_t length,
                                           ferrywire_access access,
                                           int gpu,
                                           ferrywire_region **result);

// Its first byte. Memory that the engine allocated lasts as long as the handle.
void *ferrywire_region_address(const ferrywire_region *region);

uint64_t ferrywire_region_length(const ferrywire_region *region);

// It lasts as long as the handle.
const char *ferrywire_region_name(const ferrywire_region *region);

// Withdraws the region: once this succeeds, nothing more lands in it. Transfers that use it end
// with FERRYWIRE_CLOSED. After FERRYWIRE_CAUSE_MEMORY_BUSY, call it again.
ferrywire_status ferrywire_region_close(const ferrywire_region *region);

// Closes the region if it is open, and frees the handle.
void ferrywire_region_free(ferrywire_region *region);

// Makes a new connection, within the engine's timeout. A NULL token is the engine's own.
ferrywire_status ferrywire_connect(const ferrywire_engine *engine,
                                   const char *address,
                                   const char *token,
                                   ferrywire_peer **result);

// The other engine's address. It lasts as long as the handle.
const char *ferrywire_peer_address(const ferrywire_peer *peer);

// The transport that was agreed, such as "shm". It lasts as long as the handle.
const char *ferrywire_peer_transport(const ferrywire_peer *peer);

// A random number that every handle on the connection gives, at both ends.
uint64_t ferrywire_peer_id(const ferrywire_peer *peer);

// FERRYWIRE_OK while the connection is open, and then why it ended.
ferrywire_status ferrywire_peer_status(const ferrywire_peer *peer);

ferrywire_status ferrywire_peer_stats(const ferrywire_peer *peer, ferrywire_stats *result);

// Ends the connection: once this succeeds, nothing more from it lands here.
ferrywire_status ferrywire_peer_close(const ferrywire_peer *peer);

// Frees the handle. The connection stays open, as it may have others.
void ferrywire_peer_free(ferrywire_peer *peer);

// Asks the peer for a region, and waits for the answer within the engine's timeout.
ferrywire_status ferrywire_lookup(const ferrywire_peer *peer,
                                  const char *name,
                                  ferrywire_remote **result);

uint64_t ferrywire_remote_length(const ferrywire_remote *remote);

void ferrywire_remote_free(ferrywire_remote *remote);

// Starts one transfer that copies every batch into the peer. It does not block, and checks every
// block before a byte moves. Neither transfers nor their blocks are ordered.
ferrywire_status ferrywire_write(const ferrywire_peer *peer,
                                 const ferrywire_batch *batches,
                                 size_t count,
                                 const ferrywire_options *options,
                                 ferrywire_transfer **result);

// As ferrywire_write, from the peer's regions into the local ones.
ferrywire_status ferrywire_read(const ferrywire_peer *peer,
                                const ferrywire_batch *batches,
                                size_t count,
                                const ferrywire_options *options,
                                ferrywire_transfer **result);

// Waits until it has ended. On success every byte is in the destination's memory, and their count
// is in `bytes`, which may be NULL. After FERRYWIRE_TIMEOUT it is still running.
ferrywire_status ferrywire_transfer_wait(const ferrywire_transfer *transfer,
                                         double timeout,
                                         uint64_t *bytes);

// Starts no more of it, and returns at once. Wait for it before reusing its memory.
ferrywire_status ferrywire_transfer_cancel(const ferrywire_transfer *transfer);

// Frees the handle. The transfer runs on.
void ferrywire_transfer_free(ferrywire_transfer *transfer);

// Sends a notification. Those sent this way keep their order, and wait for no transfer.
ferrywire_status ferrywire_notify(const ferrywire_peer *peer,
                                  const void *data,
                                  size_t length,
                                  ferrywire_transfer **result);

// Waits for the next notification from any peer.
ferrywire_status ferrywire_notification_wait(const ferrywire_engine *engine,
                                             double timeout,
                                             ferrywire_notification **result);

// Its bytes, which last as long as the handle. No 0 is added to them.
const void *ferrywire_notification_data(const ferrywire_notification *notification);

size_t ferrywire_notification_length(const ferrywire_notification *notification);

// Makes a handle on the connection that it came by.
ferrywire_status ferrywire_notification_peer(const ferrywire_notification *notification,
                                             ferrywire_peer **result);

void ferrywire_notification_free(ferrywire_notification *notification);

// Opens a lease. The first transfer that names it, from any peer, takes it.
ferrywire_status ferrywire_lease_new(const ferrywire_engine *engine, ferrywire_lease **result);

// FERRYWIRE_LEASE_ID_SIZE bytes, to send to the peer by any channel. They last as long as the
// handle.
const uint8_t *ferrywire_lease_id(const ferrywire_lease *lease);

// Waits until its transfer has succeeded, and stores that one's length in `bytes`, which may be
// NULL. After any failure, close the lease before reusing the memory.
ferrywire_status ferrywire_lease_wait(const ferrywire_lease *lease,
                                      double timeout,
                                      uint64_t *bytes);

// Takes the memory back: once this succeeds, no byte of the lease's write lands, and its read
// cannot succeed with later bytes. After FERRYWIRE_CAUSE_MEMORY_BUSY, call it again.
ferrywire_status ferrywire_lease_close(const ferrywire_lease *lease);

// Closes the lease if it is open, and frees the handle.
void ferrywire_lease_free(ferrywire_lease *lease);

ferrywire_status ferrywire_queue_new(ferrywire_queue **result);

// A descriptor for epoll, or -1 for NULL. When it is readable, pop with a timeout of 0 until
// FERRYWIRE_TIMEOUT. Neither read nor close it.
int ferrywire_queue_fd(const ferrywire_queue *queue);

// Gives one completion when the transfer ends. Its handle may be freed before that.
ferrywire_status ferrywire_queue_add_transfer(const ferrywire_queue *queue,
                                              uint64_t key,
                                              const ferrywire_transfer *transfer);

// Gives one completion, with what ferrywire_lease_wait would.
ferrywire_status ferrywire_queue_add_lease(const ferrywire_queue *queue,
                                           uint64_t key,
                                           const ferrywire_lease *lease);

// Gives a completion for each of the engine's notifications, and one that fails when it closes.
ferrywire_status ferrywire_queue_watch_notifications(const ferrywire_queue *queue,
                                                     uint64_t key,
                                                     const ferrywire_engine *engine);

// Gives a completion for each connection that opens or ends from now on. One with no peer says
// that the engine has closed, or with FERRYWIRE_QUEUE_FULL that some were not popped in time.
ferrywire_status ferrywire_queue_watch_peers(const ferrywire_queue *queue,
                                             uint64_t key,
                                             const ferrywire_engine *engine);

// Waits for the next completion, which goes to one thread. That has a status of its own.
ferrywire_status ferrywire_queue_pop(const ferrywire_queue *queue,
                                     double timeout,
                                     ferrywire_completion *result);

// Frees the queue, with the completions that are still in it. Transfers run on.
void ferrywire_queue_free(ferrywire_queue *queue);

// Sends the log to `logger`, from FERRYWIRE_LOG's level or else from info. Call it once, before
// the first engine. Without it the log goes to standard error, and only if that variable is set.
ferrywire_status ferrywire_set_logger(ferrywire_logger logger, void *context);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* FERRYWIRE_H */
