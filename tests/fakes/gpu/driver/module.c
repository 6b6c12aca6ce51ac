/* Checks a module's image and a launch as a driver would. kernel.c then runs the source. */
#include "model.h"

#include <elf.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The model is the oldest driver that ferrywire supports, on an A100 or an MI300. */
enum { NEWEST_PTX = 70, SM = 80, GFX942 = 0x4c, CODE_OBJECT_V5 = 3 };

/* Its handle is its one kernel's too. */
typedef struct {
    int gpu;
    const char *code;
    size_t len;
    struct {
        const char *name;
        uintptr_t address;
        size_t len;
    } variable;
} module;

typedef struct {
    unsigned blocks, threads;
    kernel_arguments arguments;
} grid_launch;

static int read_ptx(const char *image, module *into) {
    const char *version = strstr(image, "\n.version "), *target = strstr(image, "\n.target ");
    int major, minor, sm;
    if (!version || sscanf(version, "\n.version %d.%d", &major, &minor) != 2) return INVALID_IMAGE;
    if (!target || sscanf(target, "\n.target sm_%d", &sm) != 1) return INVALID_IMAGE;
    into->code = image;
    into->len = strlen(image);
    return major * 10 + minor <= NEWEST_PTX && sm <= SM ? OK : NO_BINARY_FOR_GPU;
}

/* A bundle has a count, and then for each file its offset, its length and its target's name. */
static int read_bundle(const char *image, module *into) {
    static const char magic[] = "__CLANG_OFFLOAD_BUNDLE__", wanted[] = "hipv4-amdgcn-amd-amdhsa--gfx942";
    if ((uintptr_t)image % 8 || memcmp(image, magic, strlen(magic))) return INVALID_IMAGE;
    const char *at = image + strlen(magic);
    uint64_t count;
    memcpy(&count, at, sizeof count);
    at += sizeof count;
    for (struct { uint64_t offset, len, name_len; } entry; count--; at += entry.name_len) {
        memcpy(&entry, at, sizeof entry);
        at += sizeof entry;
        if (entry.name_len != strlen(wanted) || memcmp(at, wanted, entry.name_len)) continue;
        into->code = image + entry.offset;
        into->len = entry.len;
        const Elf64_Ehdr *elf = (const void *)into->code;
        bool fits = !memcmp(elf->e_ident, ELFMAG, SELFMAG) && elf->e_type == ET_DYN &&
                    elf->e_machine == EM_AMDGPU && (elf->e_flags & 0xff) == GFX942 &&
                    elf->e_ident[EI_ABIVERSION] <= CODE_OBJECT_V5;
        return fits ? OK : INVALID_IMAGE;
    }
    return NO_BINARY_FOR_GPU;
}

int load_module(int gpu, void **handle, const char *image) {
    counts[MODULE_LOADS]++;
    wait_while_spinning();
    if (!enabled("TEST_GPU_KERNEL")) return NO_BINARY_FOR_GPU;
    module loaded = {.gpu = gpu};
    int status = is_amd ? read_bundle(image, &loaded) : read_ptx(image, &loaded);
    if (!status) *handle = memcpy(malloc(sizeof loaded), &loaded, sizeof loaded);
    return status;
}

/* Whether a PTX entry point's parameters are as wide as `kernel_arguments` has them. */
static bool takes_our_arguments(const char *entry) {
    char widths[64] = "";
    const char *end = strchr(entry, ')');
    for (const char *at = entry; (at = strstr(at, ".param .u")) && at < end && strlen(widths) < 60;)
        strncat(widths, at += strlen(".param .u"), 3);
    return !strcmp(widths, "64 32 32 32 ");
}

int find_kernel(void **kernel, void *handle, const char *name) {
    module *loaded = *kernel = handle;
    char symbol[128];
    snprintf(symbol, sizeof symbol, is_amd ? "%s.kd" : ".entry %s(", name);
    const char *entry = memmem(loaded->code, loaded->len, symbol, strlen(symbol));
    if (!entry) return NOT_FOUND;
    return is_amd || takes_our_arguments(entry) ? OK : INVALID_IMAGE;
}

void *test_gpu_module_with(const char *name, uintptr_t address, size_t len) {
    module loaded = {.code = "", .variable = {strdup(name), address, len}};
    return memcpy(malloc(sizeof loaded), &loaded, sizeof loaded);
}

int find_variable(uintptr_t *address, size_t *len, void *handle, const char *name) {
    module *loaded = handle;
    if (!loaded) return INVALID_HANDLE;
    if (!loaded->variable.name || strcmp(loaded->variable.name, name)) return NOT_FOUND;
    *address = loaded->variable.address;
    *len = loaded->variable.len;
    return OK;
}

static int run_launch(int gpu, void *work) {
    grid_launch *it = work;
    return run_kernel(gpu, it->blocks, it->threads, it->arguments);
}

int launch(int gpu, void *kernel, const unsigned grid[3], const unsigned block[3], unsigned shared,
           void *stream, void **arguments, void **extra) {
    if (!kernel || ((module *)kernel)->gpu != gpu) return INVALID_HANDLE;
    bool is_flat = grid[1] == 1 && grid[2] == 1 && block[1] == 1 && block[2] == 1;
    bool fits = grid[0] && block[0] && block[0] <= most_threads && (uint64_t)grid[0] * block[0] <= UINT32_MAX;
    if (!is_flat || !fits || shared || !arguments || extra) return INVALID_VALUE;
    if (!enabled("TEST_GPU_COPIES")) return ILLEGAL_ADDRESS;
    grid_launch *it = malloc(sizeof *it);
    uint32_t **words = (uint32_t **)arguments;
    *it = (grid_launch){grid[0], block[0], {*(uint64_t *)arguments[0], *words[1], *words[2], *words[3]}};
    counts[LAUNCHES]++;
    counts[COPIES_ON + gpu]++;
    return enqueue(gpu, stream, run_launch, it);
}
