/* Registering a stand-in GPU's dma-buf, by the NIC's usual path or by Data Direct. The rules are
 * those of rdma-core's manual pages and of Linux's mlx5 driver. */
#include "nic.h"

#include <dlfcn.h>
#include <unistd.h>

/* Older headers lack MLX5DV_REG_DMABUF_ACCESS_DATA_DIRECT. */
#define ACCESS_DATA_DIRECT 1

static bool has_data_direct(void) { return is_switched_on("TEST_NIC_DATA_DIRECT", false); }

static void *refuse(int cause) {
    errno = cause;
    return NULL;
}

static struct ibv_mr *add_dmabuf(struct ibv_pd *domain, uint64_t offset, size_t len, uint64_t iova, int fd, int access, enum path path) {
    void *cuda = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    void *driver = cuda ? cuda : dlopen("libamdhip64.so", RTLD_LAZY | RTLD_NOLOAD);
    if (!driver || fd < 0) return refuse(EBADF);
    void *(*pages_of)(int, uint64_t, size_t) = dlsym(driver, "test_gpu_dma_by_descriptor");
    bool (*is_mapped_by_pcie)(int) = dlsym(driver, "test_gpu_is_mapped_by_pcie");
    /* The second device has only a PCIe link to the GPU. */
    if (path == TO_GPU_DIRECTLY && !is_mapped_by_pcie(fd)) return refuse(EINVAL);
    void *pages = (offset - iova) % getpagesize() == 0 ? pages_of(fd, offset, len) : NULL;
    return pages ? add_region(domain, pages, len, iova, access, path, !cuda) : refuse(EINVAL);
}

struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *domain, uint64_t offset, size_t len, uint64_t iova, int fd, int access) {
    return add_dmabuf(domain, offset, len, iova, fd, access, TO_GPU);
}

struct ibv_mr *mlx5dv_reg_dmabuf_mr(struct ibv_pd *domain, uint64_t offset, size_t len, uint64_t iova, int fd, int access, int mlx5_access) {
    if (!(mlx5_access & ACCESS_DATA_DIRECT)) return add_dmabuf(domain, offset, len, iova, fd, access, TO_GPU);
    if (iova % getpagesize()) return refuse(EOPNOTSUPP);
    return has_data_direct() ? add_dmabuf(domain, offset, len, iova, fd, access, TO_GPU_DIRECTLY) : refuse(EINVAL);
}

int mlx5dv_get_data_direct_sysfs_path(struct ibv_context *context, char *path, size_t room) {
    if (!has_data_direct()) return ENODEV;
    int bus = nic_of(context) ? 9 : 1;
    int len = snprintf(path, room, "/devices/pci0000:%da/0000:%da:00.0/0000:%da:02.0/0000:%dc:00.0", bus, bus, bus, bus);
    return (size_t)len < room ? 0 : ENOSPC;
}

/* For tests: how many registrations of this length take a path and have all these access flags. */
int test_nic_count_regions(size_t len, enum path path, unsigned access) {
    int count = 0;
    pthread_mutex_lock(&lock);
    for (struct region *region = regions; region; region = region->next)
        count += region->verbs.length == len && region->path == path && (region->access & access) == access;
    pthread_mutex_unlock(&lock);
    return count;
}
