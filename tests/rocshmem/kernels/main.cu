// suite CASE[=NUMBER]...: runs the cases on every rank, and prints "ok RANK".
#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>

#include "suite.hpp"

static const char *running = "set-up";

static std::map<std::string, void (*)(Bed)> &cases() {
    static std::map<std::string, void (*)(Bed)> all;
    return all;
}

bool add_case(const char *name, void (*run)(Bed)) { return cases().emplace(name, run).second; }

[[noreturn]] static void fail(const std::string &problem) {
    fprintf(stderr, "%s: %s\n", running, problem.c_str());
    exit(1);
}

void check(hipError_t error) {
    if (error != hipSuccess) fail(hipGetErrorString(error));
}

int wave_lanes() {
    int lanes = 0;
    check(hipDeviceGetAttribute(&lanes, hipDeviceAttributeWarpSize, 0));
    return lanes;
}

void finish(const Bed &bed) {
    check(hipGetLastError());
    unsigned line = 0;
    check(hipMemcpy(&line, bed.failed_line, sizeof line, hipMemcpyDefault));
    if (line) fail("the check on line " + std::to_string(line) + " failed on rank " + std::to_string(bed.me));
    rocshmem_barrier_all();
}

void clear(const Bed &bed) {
    check(hipMemset(bed.heap, 0, BED_BYTES));
    check(hipMemset(bed.plain, 0, BED_BYTES));
    check(hipDeviceSynchronize());
    rocshmem_barrier_all();
}

// As DeepEP does, before the library has started.
static const rocshmem_team_t WORLD = ROCSHMEM_TEAM_WORLD;

int main(int argc, char **argv) {
    setvbuf(stdout, nullptr, _IOLBF, 0);
    rocshmem_init();
    Bed bed{};
    bed.me = rocshmem_my_pe();
    bed.n = rocshmem_n_pes();
    bed.heap = static_cast<char *>(rocshmem_malloc(BED_BYTES));
    if (!bed.heap || bed.n < 2) fail("the suite needs two ranks, and a heap of 1 MiB");
    check(hipMalloc(&bed.plain, BED_BYTES));
    check(hipMalloc(&bed.failed_line, sizeof(unsigned)));
    check(hipMemset(bed.failed_line, 0, sizeof(unsigned)));
    if (rocshmem_team_split_strided(WORLD, 1, 2, bed.n / 2, nullptr, 0, &bed.odd_ranks)) fail("no team");

    for (int i = 1; i < argc; i++) {
        std::string word = running = argv[i];
        size_t equals = word.find('=');
        auto found = cases().find(word.substr(0, equals));
        if (found == cases().end()) fail("there is no such case");
        bed.argument = equals == word.npos ? 0 : atol(argv[i] + equals + 1);
        found->second(bed);
    }
    rocshmem_team_destroy(bed.odd_ranks);
    rocshmem_free(bed.heap);
    rocshmem_finalize();
    printf("ok %d\n", bed.me);
}
