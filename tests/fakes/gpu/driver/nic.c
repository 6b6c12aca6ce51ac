/* Preloaded, this lets a real verbs device register a stand-in GPU's memory.
 *
 * ferrywire finds libibverbs' functions with dlsym, so that is what is wrapped. A registration of
 * device memory becomes one of the host pages behind it, at the address that the caller asked for. */
#include <dlfcn.h>
#include <errno.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __aarch64__
#define FIRST_GLIBC "GLIBC_2.17"
#else
#define FIRST_GLIBC "GLIBC_2.2.5"
#endif

static void *(*register_pages)(void *domain, void *pages, size_t len, uint64_t iova, unsigned access);

static void *real_dlsym(void *library, const char *name) {
    void *(*next)(void *, const char *) = dlvsym(RTLD_NEXT, "dlsym", FIRST_GLIBC);
    return next(library, name);
}

static void *from_driver(const char *name) {
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    if (!driver) driver = dlopen("libamdhip64.so", RTLD_LAZY | RTLD_NOLOAD);
    return driver ? real_dlsym(driver, name) : NULL;
}

static void *fail(int cause) {
    errno = cause;
    return NULL;
}

static void *by_address_at(void *domain, void *address, size_t len, uint64_t iova, unsigned access) {
    bool (*owns)(void *) = from_driver("test_gpu_owns");
    void *(*dma)(void *, size_t) = from_driver("test_gpu_dma_by_address");
    void *pages = owns && owns(address) ? dma(address, len) : address;
    return pages ? register_pages(domain, pages, len, iova, access) : fail(EFAULT);
}

static void *by_address(void *domain, void *address, size_t len, unsigned access) {
    return by_address_at(domain, address, len, (uintptr_t)address, access);
}

static void *by_descriptor(void *domain, uint64_t offset, size_t len, uint64_t iova, int fd, int access) {
    void *(*dma)(int, uint64_t, size_t) = from_driver("test_gpu_dma_by_descriptor");
    /* The kernel wants both at the same place in a page. */
    void *pages = dma && (offset - iova) % 4096 == 0 ? dma(fd, offset, len) : NULL;
    return pages ? register_pages(domain, pages, len, iova, access) : fail(EINVAL);
}

void *dlsym(void *library, const char *name) {
    void *wrapper = !strcmp(name, "ibv_reg_mr")          ? (void *)by_address
                    : !strcmp(name, "ibv_reg_mr_iova")   ? (void *)by_address_at
                    : !strcmp(name, "ibv_reg_mr_iova2")  ? (void *)by_address_at
                    : !strcmp(name, "ibv_reg_dmabuf_mr") ? (void *)by_descriptor
                                                         : NULL;
    if (!wrapper) return real_dlsym(library, name);
    register_pages = real_dlsym(library, "ibv_reg_mr_iova2");
    return wrapper;
}
