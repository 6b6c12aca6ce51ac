/* Loads the plugin as NCCL does, and drives its tables as NCCL's proxy threads would.
 *
 *   nccl-host [-n RANKS] [-m host|gpu|dmabuf] [-s LARGEST_MESSAGE] [-p 0|1] LIBRARY TABLES CASES
 *
 * TABLES lists v6 to v12, flagcx, and the one-sided v13 to v17. CASES lists cases or groups of
 * them. With -p 1, receives say that a kernel polls their data. Rank 0 prints a line for each case
 * passed; the plugin's log goes to standard error. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <unistd.h>

#include "host.h"

int rank, ranks = 2, version;
void *table;
size_t largest = MiB;

static const struct {
    const char *name;
    const test_case *cases;
} groups[] = {
    {"tables", table_cases},       {"connections", connection_cases}, {"messages", message_cases},
    {"collectives", collective_cases}, {"rma", rma_cases},            {"rccl", rccl_cases},
    {NULL, fault_cases},           {NULL, gpu_cases},                {NULL, order_cases},
    {NULL, rma_setup_cases},
};

static const char *library_path, *table_names, *case_names, *running = "start";
static void *library;
static pthread_mutex_t log_lock = PTHREAD_MUTEX_INITIALIZER;
static char last_warning[2048];

void fail(const char *file, int line, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char text[512];
    vsnprintf(text, sizeof text, format, arguments);
    fprintf(stderr, "FAILED %s, v%d, rank %d, at %s:%d: %s\n", running, version, rank, file, line,
            text);
    _exit(1);
}

void log_line(int level, unsigned long flags, const char *file, int line, const char *format, ...) {
    enum { WARN = 2, INFO = 3, NET = 16 };
    CHECK((level == WARN || level == INFO) && (flags & NET) && file && line > 0);
    char text[sizeof last_warning];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    pthread_mutex_lock(&log_lock);
    if (level == WARN) strcpy(last_warning, text);
    fprintf(stderr, "[%d] %s %s\n", rank, level == WARN ? "WARN" : "INFO", text);
    pthread_mutex_unlock(&log_lock);
}

bool warned(const char *text) {
    pthread_mutex_lock(&log_lock);
    bool found = strstr(last_warning, text);
    pthread_mutex_unlock(&log_lock);
    return found || version == FLAGCX;
}

void load_library(void) {
    library = dlopen(library_path, RTLD_NOW | RTLD_LOCAL);
    if (!library) fail(__FILE__, __LINE__, "%s", dlerror());
    char symbol[64];
    const char *kind = version == FLAGCX ? "flagcxNetAdaptor" : version < 13 ? "ncclNet" : "ncclRma";
    snprintf(symbol, sizeof symbol, "%sPlugin_v%d", kind, version);
    table = dlsym(library, symbol);
    if (!table) fail(__FILE__, __LINE__, "%s", dlerror());
}

void unload_library(void) {
    OK(dlclose(library));
    table = NULL;
}

static bool is_named(const char *name, const char *item, size_t len) {
    return name && strlen(name) == len && !strncmp(name, item, len);
}

static void run_cases(const char *item, size_t len) {
    int found = 0;
    for (int group = 0; group < COUNT(groups); group++)
        for (const test_case *it = groups[group].cases; it->name; it++) {
            if (!is_named(groups[group].name, item, len) && !is_named(it->name, item, len)) continue;
            running = it->name;
            it->run();
            barrier();
            if (rank == 0) printf("passed v%d %s\n", version, it->name);
            found++;
        }
    if (!found) fail(__FILE__, __LINE__, "no case is called %.*s", (int)len, item);
}

static const char *next_item(const char *item) {
    const char *comma = strchr(item, ',');
    return comma ? comma + 1 : NULL;
}

static void each_rank(void) {
    if (memory != HOST_MEMORY) start_gpu();
    for (const char *name = table_names; name; name = next_item(name)) {
        version = name[0] == 'v' ? atoi(name + 1) : FLAGCX;
        load_library();
        for (const char *item = case_names; item; item = next_item(item))
            run_cases(item, strcspn(item, ","));
        unload_library();
    }
}

int main(int count, char **arguments) {
    for (int option; (option = getopt(count, arguments, "n:m:p:s:")) != -1;) {
        if (option == 'n') ranks = atoi(optarg);
        else if (option == 'p') is_polled = atoi(optarg);
        else if (option == 's') largest = strtoul(optarg, NULL, 0);
        else if (option == 'm' && !strcmp(optarg, "gpu")) memory = GPU_MEMORY;
        else if (option == 'm' && !strcmp(optarg, "dmabuf")) memory = GPU_DMABUF;
        else CHECK(option == 'm' && !strcmp(optarg, "host"));
    }
    CHECK(count - optind == 3 && ranks >= 1 && ranks <= MAX_RANKS);
    library_path = arguments[optind];
    table_names = arguments[optind + 1];
    case_names = arguments[optind + 2];
    setvbuf(stdout, NULL, _IOLBF, 0);
    return run_job(each_rank);
}
