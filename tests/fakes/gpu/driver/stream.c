/* Streams and events.
 *
 * Work happens in order and as late as a driver may do it: on the thread that waits for it. So code
 * that forgets to wait always finds the work undone. */
#include "model.h"

#include <stdlib.h>

enum { PER_THREAD = 2, NON_BLOCKING = 1, CAPTURE_RELAXED = 2, EVENT_SLEEPS = 1 };
enum { NOT_CAPTURING, CAPTURING, CAPTURE_RUINED };

typedef struct job {
    struct job *next;
    struct stream *stream;
    int (*run)(int gpu, void *work);
    void *work;
    bool held;
} job;

typedef struct stream {
    struct stream *next;
    int gpu, capture;
    bool blocking, running;
    job *first, *last;
    uint64_t queued, done;
} stream;

typedef struct {
    int gpu;
    bool sleeps;
    stream *stream;
    uint64_t position;
} event;

static stream *streams, *legacy[GPUS];
static __thread stream *per_thread[GPUS];
static __thread int capture_mode;
static bool spinning;
/* After a fault, all of a GPU's work fails for good. */
static _Atomic int faults[GPUS];

/* The mutex is held for the static functions. */

static stream *new_stream(int gpu, bool blocking) {
    stream *made = malloc(sizeof *made);
    *made = (stream){.next = streams, .gpu = gpu, .blocking = blocking};
    return streams = made;
}

static stream *resolve(int gpu, void *handle) {
    if ((uintptr_t)handle <= PER_THREAD) {
        stream **slot = (uintptr_t)handle == PER_THREAD ? &per_thread[gpu] : &legacy[gpu];
        return *slot ? *slot : (*slot = new_stream(gpu, true));
    }
    stream *at = streams;
    while (at && at != handle) at = at->next;
    return at;
}

/* The capturing stream that a use of `queue` would involve. The legacy stream joins blocking ones. */
static stream *capturer(stream *queue) {
    for (stream *at = streams; at; at = at->next)
        if (at->capture && (at == queue || (queue == legacy[at->gpu] && at->blocking))) return at;
    return NULL;
}

/* Any use of a stream in a capture ruins it here, as ferrywire must stay out of graphs. */
static int use(stream *queue) {
    if (!queue) return INVALID_HANDLE;
    stream *ruined = capturer(queue);
    if (ruined) ruined->capture = CAPTURE_RUINED;
    return ruined ? CAPTURE_UNSUPPORTED : faults[queue->gpu];
}

static job *append(stream *queue, int (*run)(int, void *), void *work, bool held) {
    job *made = malloc(sizeof *made);
    *made = (job){NULL, queue, run, work, held};
    *(queue->first ? &queue->last->next : &queue->first) = made;
    queue->queued++;
    return queue->last = made;
}

static bool can_step(const stream *queue) { return queue->first && !queue->first->held && !queue->running; }

static void step(stream *queue) {
    job *first = queue->first;
    queue->running = true;
    pthread_mutex_unlock(&mutex);
    int status = faults[queue->gpu] ? OK : first->run(queue->gpu, first->work);
    pthread_mutex_lock(&mutex);
    if (status) faults[queue->gpu] = status;
    queue->first = first->next;
    queue->running = false;
    queue->done++;
    free(first->work);
    free(first);
    pthread_cond_broadcast(&changed);
}

static int wait_for(stream *queue, uint64_t position) {
    /* The wait that would break another thread's graph capture. */
    if (capture_mode != CAPTURE_RELAXED) return NOT_SUPPORTED;
    counts[WAITS]++;
    while (spinning || queue->done < position) {
        if (!spinning && can_step(queue)) step(queue);
        else pthread_cond_wait(&changed, &mutex);
    }
    return faults[queue->gpu];
}

static stream *lock_and_resolve(int gpu, void *handle) {
    pthread_mutex_lock(&mutex);
    return resolve(gpu, handle);
}

static int unlock_with(int status) {
    pthread_mutex_unlock(&mutex);
    return status;
}

int enqueue(int gpu, void *handle, int (*run)(int, void *), void *work) {
    wait_while_spinning();
    stream *queue = lock_and_resolve(gpu, handle);
    int status = queue && queue->gpu != gpu ? INVALID_HANDLE : use(queue);
    if (status) free(work);
    else append(queue, run, work, false);
    return unlock_with(status);
}

void *enqueue_held(int gpu, void *handle, int (*run)(int, void *), void *work) {
    job *held = append(lock_and_resolve(gpu, handle), run, work, true);
    pthread_mutex_unlock(&mutex);
    return held;
}

/* The stream then runs on with nobody waiting for it. */
void release_held(void *handle) {
    job *held = handle;
    pthread_mutex_lock(&mutex);
    stream *queue = held->stream;
    held->held = false;
    while (queue->first && !queue->first->held) {
        if (can_step(queue)) step(queue);
        else pthread_cond_wait(&changed, &mutex);
    }
    pthread_mutex_unlock(&mutex);
}

void test_gpu_spin(bool value) {
    pthread_mutex_lock(&mutex);
    spinning = value;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&mutex);
}

void wait_while_spinning(void) {
    pthread_mutex_lock(&mutex);
    while (spinning) pthread_cond_wait(&changed, &mutex);
    pthread_mutex_unlock(&mutex);
}

int create_stream(int gpu, void **made, unsigned flags) {
    if (flags > NON_BLOCKING) return INVALID_VALUE;
    use_gpu(gpu);
    pthread_mutex_lock(&mutex);
    *made = new_stream(gpu, flags != NON_BLOCKING);
    return unlock_with(OK);
}

void *test_gpu_create_stream(int gpu) {
    void *made;
    if (initialise() || create_stream(gpu, &made, 0)) abort();
    return made;
}

int stream_gpu(int gpu, void *handle, int *found) {
    stream *queue = lock_and_resolve(gpu, handle);
    if (queue) *found = queue->gpu;
    return unlock_with(queue ? OK : INVALID_HANDLE);
}

/* Each query that fails lets the stream take one step, so that polling ends. */
int query_stream(int gpu, void *handle) {
    stream *queue = lock_and_resolve(gpu, handle);
    int status = use(queue);
    if (status || !queue->first) return unlock_with(status);
    if (!spinning && can_step(queue)) step(queue);
    return unlock_with(NOT_READY);
}

int finish_stream(int gpu, void *handle) {
    stream *queue = lock_and_resolve(gpu, handle);
    int status = use(queue);
    return unlock_with(status ? status : wait_for(queue, queue->queued));
}

int finish_device(int gpu) {
    int status = OK;
    pthread_mutex_lock(&mutex);
    for (stream *at = streams; at && !status; at = at->next) {
        if (at->gpu != gpu) continue;
        status = use(at);
        if (!status && at->first) status = wait_for(at, at->queued);
    }
    return unlock_with(status);
}

int is_capturing(int gpu, void *handle, int *status) {
    stream *queue = lock_and_resolve(gpu, handle);
    if (!queue) return unlock_with(INVALID_HANDLE);
    *status = queue->capture;
    return unlock_with(!queue->capture && capturer(queue) ? CAPTURE_IMPLICIT : OK);
}

bool test_gpu_capture(void *handle, bool capturing) {
    stream *queue = lock_and_resolve(0, handle);
    bool is_unharmed = queue->capture != CAPTURE_RUINED;
    queue->capture = capturing ? CAPTURING : NOT_CAPTURING;
    return unlock_with(is_unharmed);
}

int swap_capture_mode(int *mode) {
    int before = capture_mode;
    capture_mode = *mode;
    *mode = before;
    return OK;
}

int create_event(int gpu, void **handle, unsigned flags) {
    if (flags > 7) return INVALID_VALUE;
    event *made = *handle = malloc(sizeof *made);
    *made = (event){.gpu = gpu, .sleeps = flags & EVENT_SLEEPS};
    return OK;
}

int record_event(int gpu, void *handle, void *stream_handle) {
    event *mark = handle;
    stream *queue = lock_and_resolve(gpu, stream_handle);
    int status = queue && queue->gpu != mark->gpu ? INVALID_HANDLE : use(queue);
    if (!status) mark->stream = queue, mark->position = queue->queued;
    return unlock_with(status);
}

int finish_event(void *handle) {
    event *mark = handle;
    if (!mark->sleeps) counts[BUSY_EVENT_WAITS]++;
    pthread_mutex_lock(&mutex);
    return unlock_with(mark->stream ? wait_for(mark->stream, mark->position) : OK);
}

int destroy_event(void *handle) {
    free(handle);
    return OK;
}
