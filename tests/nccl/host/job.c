/* The ranks: child processes, and the shared page that stands in for NCCL's bootstrap network. */
#include <dirent.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "host.h"

/* A rank that hangs ends the job after this many seconds. */
enum { DEADLINE = 300 };

static struct {
    atomic_int barriers[MAX_RANKS], pids[MAX_RANKS];
    /* The last signal that each rank was seen to take, and whether a case killed it. */
    atomic_int signals_taken[MAX_RANKS], is_victim[MAX_RANKS];
    char handles[MAX_RANKS][HANDLE_BYTES];
} *board;

void relax(void) { sched_yield(); }

void barrier(void) {
    int reached = ++board->barriers[rank];
    for (int other = 0; other < ranks; other++)
        while (board->barriers[other] < reached && !board->is_victim[other]) usleep(100);
}

void share_handles(const void *own, char all[][HANDLE_BYTES]) {
    memcpy(board->handles[rank], own, HANDLE_BYTES);
    barrier();
    memcpy(all, board->handles, ranks * HANDLE_BYTES);
    barrier();
}

void signal_rank(int other, int signal) {
    if (signal == SIGKILL) board->is_victim[other] = true;
    OK(kill(board->pids[other], signal));
    while (board->signals_taken[other] != signal) usleep(100);
}

int count_entries(const char *path) {
    DIR *directory = opendir(path);
    CHECK(directory);
    int count = 0;
    for (struct dirent *entry; (entry = readdir(directory));) count += entry->d_name[0] != '.';
    closedir(directory);
    return count;
}

/* Tells the ranks of each other's signals, and returns whether all ended as they should. */
static bool watch_ranks(void) {
    for (int living = ranks; living > 0;) {
        int status, which = 0, pid = waitpid(-1, &status, WUNTRACED | WCONTINUED);
        CHECK(pid > 0);
        while (board->pids[which] != pid) which++;
        if (WIFSTOPPED(status) || WIFCONTINUED(status)) {
            board->signals_taken[which] = WIFSTOPPED(status) ? SIGSTOP : SIGCONT;
            continue;
        }
        if (status != 0 && !board->is_victim[which]) {
            fprintf(stderr, "FAILED: rank %d ended with wait status %#x\n", which, status);
            return false;
        }
        board->signals_taken[which] = SIGKILL;
        living--;
    }
    return true;
}

int run_job(void (*each_rank)(void)) {
    board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(board != MAP_FAILED);
    for (rank = 0; rank < ranks; rank++) {
        pid_t pid = fork();
        CHECK(pid >= 0);
        board->pids[rank] = pid ? pid : getpid();
        if (pid) continue;
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        alarm(DEADLINE);
        each_rank();
        exit(0);
    }
    return watch_ranks() ? 0 : 1;
}
