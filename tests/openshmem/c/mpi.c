/* What an MPI library in the same process says on the launcher's socket. */
#include <unistd.h>

#include "suite.h"

static void ask(const char *request, const char *answer) {
    int socket = atoi(getenv("PMI_FD"));
    char heard[200] = "";
    CHECK(write(socket, request, strlen(request)) > 0);
    CHECK(read(socket, heard, sizeof heard - 1) > 0 && strstr(heard, answer));
}

static void mpi_finalize(void) { ask("cmd=finalize\n", "finalize_ack"); }

static void mpi_init(void) {
    ask("cmd=init pmi_version=1 pmi_subversion=1\n", "response_to_init");
    atexit(mpi_finalize);
}

__attribute__((constructor)) static void before_shmem_init(void) {
    if (getenv("MPI_FIRST")) mpi_init();
}

CASE(mpi_init) { mpi_init(); }
