// Two processes with no launcher, which start the library as DeepEP does, and start it again.
#include <dlfcn.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <rocshmem/host.hpp>
#include <vector>

using namespace rocshmem;
namespace host = ferrywire::host;
using ferrywire::device::Symbols;

#define REQUIRE(condition) \
    if (!(condition)) fprintf(stderr, "library.cc:%d: %s\n", __LINE__, #condition), _exit(1)

static int ids[2];
static int fills, late_fills;
static std::atomic<int> lost{-1};

static int start(int rank, int ranks) {
    rocshmem_uniqueid_t id;
    rocshmem_init_attr_t attr;
    if (rank == 0) REQUIRE(rocshmem_get_uniqueid(&id) == ROCSHMEM_SUCCESS);
    if (ranks == 2) REQUIRE((rank ? read(ids[0], &id, sizeof id) : write(ids[1], &id, sizeof id)) == sizeof id);
    REQUIRE(rocshmem_set_attr_uniqueid_args(rank, ranks, &id, &attr) == ROCSHMEM_SUCCESS);
    return rocshmem_init_attr(ROCSHMEM_INIT_WITH_UNIQUEID, &attr);
}

static void bad_starts_are_refused() {
    rocshmem_init_attr_t attr{};
    REQUIRE(rocshmem_init_attr(ROCSHMEM_INIT_WITH_UNIQUEID, nullptr) != ROCSHMEM_SUCCESS);
    REQUIRE(rocshmem_init_attr(ROCSHMEM_INIT_WITH_MPI_COMM, &attr) != ROCSHMEM_SUCCESS);
    attr.rank = attr.nranks = 2;
    REQUIRE(rocshmem_init_attr(ROCSHMEM_INIT_WITH_UNIQUEID, &attr) != ROCSHMEM_SUCCESS);
    // The id is all zeroes.
    attr.rank = 1;
    REQUIRE(rocshmem_init_attr(ROCSHMEM_INIT_WITH_UNIQUEID, &attr) != ROCSHMEM_SUCCESS);
}

static void exchange_words(int rank) {
    REQUIRE(host::my_pe() == rank && host::n_pes() == 2);
    REQUIRE(rocshmem_malloc(size_t(1) << 40) == nullptr);
    auto *words = static_cast<uint64_t *>(rocshmem_malloc(16));
    uint64_t sent = 10 + rank, got = 0;
    host::put_signal(host::default_ctx(), words, &sent, 8, words + 1, 1, ROCSHMEM_SIGNAL_SET, 1 - rank, true);
    host::wait(words + 1, 8, [](const void *copy, void *) { return *static_cast<const uint64_t *>(copy) == 1; }, nullptr);
    host::load(&got, words, 8);
    REQUIRE(got == 11u - rank);
    rocshmem_free(words);
}

// Calls the driver that the library has loaded.
template <class... Arguments> static void call(const char *cuda_name, const char *hip_name, Arguments... arguments) {
    void *cuda = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    void *function = cuda ? dlsym(cuda, cuda_name) : dlsym(dlopen("libamdhip64.so", RTLD_NOW), hip_name);
    REQUIRE(reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) == 0);
}

// Wherever the heap is. The blocks are longer than a piece of the library's copy.
static void exchange_gpu_buffers(int rank) {
    constexpr size_t WORDS = 600000, BYTES = WORDS * 8;
    constexpr int HIP_MEMCPY_DEFAULT = 4;
    std::vector<uint64_t> sent(WORDS), got(WORDS);
    for (size_t i = 0; i < WORDS; i++) sent[i] = 2 * i + rank;
    void *context, *block = rocshmem_malloc(BYTES);
    char *buffers;
    if (dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD)) {
        call("cuDevicePrimaryCtxRetain", "", &context, 0);
        call("cuCtxSetCurrent", "", context);
    }
    call("cuMemAlloc_v2", "hipMalloc", &buffers, 2 * BYTES);
    call("cuMemcpy", "hipMemcpy", buffers, sent.data(), BYTES, HIP_MEMCPY_DEFAULT);
    host::put(host::default_ctx(), block, buffers, BYTES, 1 - rank, false);
    host::barrier_all();
    host::get(host::default_ctx(), buffers + BYTES, block, BYTES, 1 - rank, true);
    call("cuMemcpy", "hipMemcpy", got.data(), buffers + BYTES, BYTES, HIP_MEMCPY_DEFAULT);
    REQUIRE(got == sent);
    rocshmem_free(block);
}

int main() {
    REQUIRE(pipe(ids) == 0);
    pid_t child = fork();
    int rank = child == 0;
    alarm(120);
    ferrywire_rocshmem_add_module([](const Symbols *symbols) { return fills++, symbols->default_context.context ? 0 : 1; });
    bad_starts_are_refused();
    for (int round = 1; round <= 2; round++) {
        REQUIRE(start(rank, 2) == ROCSHMEM_SUCCESS && fills == round);
        exchange_words(rank);
        exchange_gpu_buffers(rank);
        rocshmem_finalize();
    }

    // As HIP does, this module refuses at first.
    REQUIRE(start(rank, 2) == ROCSHMEM_SUCCESS);
    ferrywire_rocshmem_add_module([](const Symbols *) { return int(late_fills++ == 0); });
    void *block = rocshmem_malloc(8);
    REQUIRE(late_fills == 2);

    // The survivor of a loss cleans up, and starts again alone.
    rocshmem_set_error_handler([](int pe, const char *, void *) { lost = pe; }, nullptr);
    host::barrier_all();
    if (rank == 1) pause();
    kill(child, SIGKILL);
    waitpid(child, nullptr, 0);
    rocshmem_free(block);
    rocshmem_finalize();
    REQUIRE(lost == 1);
    REQUIRE(start(0, 1) == ROCSHMEM_SUCCESS && host::n_pes() == 1);
    rocshmem_finalize();
    puts("passed");
}
