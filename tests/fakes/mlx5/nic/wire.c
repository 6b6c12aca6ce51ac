/* The NIC's thread. Queue pairs talk in Unix datagrams, one request packet at a time. */
#include "nic.h"

#include <poll.h>
#include <signal.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define ANSWER 0xff
#define TRY_AGAIN 0xff
#define MOST_PAIRS 1024

struct packet {
    uint8_t opcode, syndrome;
    uint32_t from, key, len;
    uint64_t address;
    struct atomic atomic;
    uint8_t payload[PACKET];
};

static pthread_mutex_t starting = PTHREAD_MUTEX_INITIALIZER;
static pthread_t thread;
static int users;
static struct packet packet;

static socklen_t name_of(uint32_t number, struct sockaddr_un *name) {
    *name = (struct sockaddr_un){.sun_family = AF_UNIX};
    return offsetof(struct sockaddr_un, sun_path) + 1 + sprintf(name->sun_path + 1, "ferrywire-software-nic-%u", number);
}

int open_socket(uint32_t *number) {
    int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    struct sockaddr_un name;
    REQUIRE(fd >= 0, "no socket");
    do {
        REQUIRE(getrandom(number, sizeof *number, 0) > 0, "no random numbers");
        *number &= 0xffffff;
    } while (bind(fd, (struct sockaddr *)&name, name_of(*number, &name)) != 0);
    return fd;
}

static bool transmit(struct pair *pair, uint32_t to, size_t payload) {
    struct sockaddr_un name;
    socklen_t len = name_of(to, &name);
    packet.from = pair->verbs.qp_num;
    return sendto(pair->socket, &packet, offsetof(struct packet, payload) + payload, 0, (struct sockaddr *)&name, len) > 0;
}

/* Moves the packet's payload out of, or into, the request's local memory. */
static bool copy_local(struct pair *pair, bool is_incoming) {
    struct request *request = &pair->request;
    uint64_t skip = request->done, moved = 0;
    if (request->segments < 0) memcpy(packet.payload, request->bytes, packet.len);
    for (int index = 0; index < request->segments && moved < packet.len; index++) {
        struct mlx5_wqe_data_seg *segment = &request->segment[index];
        uint64_t len = be32toh(segment->byte_count);
        if (skip >= len) {
            skip -= len;
            continue;
        }
        len = len - skip < packet.len - moved ? len - skip : packet.len - moved;
        unsigned access = is_incoming ? IBV_ACCESS_LOCAL_WRITE : 0;
        uint64_t address = be64toh(segment->addr) + skip;
        struct region *region = find_region(pair->verbs.pd, be32toh(segment->lkey), address, len, access);
        if (!region) return false;
        is_incoming ? SANITIZE(write_range, place(region, address), len) : SANITIZE(read_range, place(region, address), len);
        is_incoming ? store(region, address, packet.payload + moved, len) : load(region, address, packet.payload + moved, len);
        moved += len;
        skip = 0;
    }
    return true;
}

static bool send_request(struct pair *pair) {
    if (is_paused || pair->awaits_answer || !fetch_request(pair)) return false;
    struct request *request = &pair->request;
    bool is_read = fetches(request->opcode), is_masked = is_atomic(request->opcode) && request->opcode != MLX5_OPCODE_ATOMIC_FA;
    REQUIRE(pair->verbs.state == IBV_QPS_RTS, "a request came before the queue pair was ready");
    REQUIRE(request->opcode != MLX5_OPCODE_SEND || request->len <= PACKET, "this model takes short messages only");
    packet.opcode = request->opcode;
    packet.key = request->key;
    packet.atomic = request->atomic;
    packet.address = request->address + request->done;
    packet.len = request->len - request->done < PACKET ? request->len - request->done : PACKET;
    pair->awaits_answer = true;
    if (is_masked && !is_switched_on("TEST_NIC_MASKED_ATOMICS", true))
        complete_request(pair, MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR);
    else if (!is_read && !copy_local(pair, false))
        complete_request(pair, MLX5_CQE_SYNDROME_LOCAL_PROT_ERR);
    else if (!transmit(pair, pair->peer, is_read ? 0 : packet.len))
        complete_request(pair, MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR);
    return true;
}

static void take_answer(struct pair *pair) {
    struct request *request = &pair->request;
    pair->awaits_answer = false;
    if (!pair->has_request || packet.syndrome == TRY_AGAIN) return;
    if (!packet.syndrome && fetches(request->opcode) && !copy_local(pair, true))
        packet.syndrome = MLX5_CQE_SYNDROME_LOCAL_PROT_ERR;
    request->done += packet.len;
    if (packet.syndrome || request->done == request->len) complete_request(pair, packet.syndrome);
}

static uint8_t serve(struct pair *pair) {
    if (pair->verbs.state < IBV_QPS_RTR) return TRY_AGAIN;
    if (pair->verbs.state == IBV_QPS_ERR || packet.from != pair->peer) return MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR;
    if (packet.opcode == MLX5_OPCODE_SEND) {
        REQUIRE(has_receive(pair), "a message came with no receive posted");
        return complete_receive(pair, packet.payload, packet.len);
    }
    if (packet.len == 0) return 0;
    bool is_read = packet.opcode == MLX5_OPCODE_RDMA_READ, is_update = is_atomic(packet.opcode);
    unsigned right = is_read ? IBV_ACCESS_REMOTE_READ : is_update ? IBV_ACCESS_REMOTE_ATOMIC : IBV_ACCESS_REMOTE_WRITE;
    struct region *region = find_region(pair->verbs.pd, packet.key, packet.address, packet.len, right);
    bool is_valid = (pair->access & right) && !(is_update && packet.address % packet.len);
    if (!is_valid || !region) {
        pair->verbs.state = IBV_QPS_ERR;
        return is_valid ? MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR : MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR;
    }
    if (is_update)
        apply_atomic(region, packet.address, &packet.atomic, packet.payload);
    else if (is_read)
        load(region, packet.address, packet.payload, packet.len);
    else
        store(region, packet.address, packet.payload, packet.len);
    return 0;
}

static bool receive_packet(struct pair *pair) {
    if (recv(pair->socket, &packet, sizeof packet, 0) <= 0) return false;
    if (packet.opcode == ANSWER) {
        take_answer(pair);
        return true;
    }
    packet.syndrome = serve(pair);
    size_t payload = fetches(packet.opcode) && !packet.syndrome ? packet.len : 0;
    packet.opcode = ANSWER;
    transmit(pair, packet.from, payload);
    return true;
}

/* No event announces a doorbell, so it naps: briefly after work, and longer when idle. */
static void *run(void *unused) {
    static struct pollfd sockets[MOST_PAIRS];
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, NULL);
    for (long nap = 0; __atomic_load_n(&users, __ATOMIC_RELAXED) > 0;) {
        bool worked = false;
        int count = 0;
        pthread_mutex_lock(&lock);
        for (struct pair *pair = pairs; pair && count < MOST_PAIRS; pair = pair->next, count++) {
            watch_doorbells(pair);
            if (sockets[count].fd != pair->socket || sockets[count].revents) worked |= receive_packet(pair);
            if (pair->verbs.state == IBV_QPS_ERR) flush(pair);
            worked |= send_request(pair);
            sockets[count] = (struct pollfd){.fd = pair->socket, .events = POLLIN};
        }
        pthread_mutex_unlock(&lock);
        nap = worked ? 20000 : nap < 4000000 ? nap + nap / 4 + 1000 : nap;
        ppoll(sockets, count, &(struct timespec){.tv_nsec = nap}, NULL);
    }
    return NULL;
}

void start_nic(void) {
    pthread_mutex_lock(&starting);
    if (__atomic_fetch_add(&users, 1, __ATOMIC_RELAXED) == 0) REQUIRE(!pthread_create(&thread, NULL, run, NULL), "no thread");
    pthread_mutex_unlock(&starting);
}

void stop_nic(void) {
    pthread_mutex_lock(&starting);
    if (__atomic_sub_fetch(&users, 1, __ATOMIC_RELAXED) == 0) pthread_join(thread, NULL);
    pthread_mutex_unlock(&starting);
}

void forget_nic(void) {
    users = 0;
    pthread_mutex_init(&starting, NULL);
}
