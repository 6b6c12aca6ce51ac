/* Whatever computes with long double, or passes it by value. Rust has no such type. */
#include <stddef.h>

#define HIDDEN __attribute__((visibility("hidden")))

_Static_assert(sizeof(long double) == 16, "LongDouble in numbers.rs has 16 bytes");

void pshmem_longdouble_put(long double *, const long double *, size_t, int);
void pshmem_longdouble_get(long double *, const long double *, size_t, int);
void pshmem_ctx_longdouble_put(void *, long double *, const long double *, size_t, int);
void pshmem_ctx_longdouble_get(void *, long double *, const long double *, size_t, int);

HIDDEN void ferrywire_shmem_longdouble_p(long double *dest, long double value, int pe) {
    pshmem_longdouble_put(dest, &value, 1, pe);
}

HIDDEN void ferrywire_shmem_ctx_longdouble_p(void *ctx, long double *dest, long double value,
                                             int pe) {
    pshmem_ctx_longdouble_put(ctx, dest, &value, 1, pe);
}

HIDDEN long double ferrywire_shmem_longdouble_g(const long double *source, int pe) {
    long double value;
    pshmem_longdouble_get(&value, source, 1, pe);
    return value;
}

HIDDEN long double ferrywire_shmem_ctx_longdouble_g(void *ctx, const long double *source, int pe) {
    long double value;
    pshmem_ctx_longdouble_get(ctx, &value, source, 1, pe);
    return value;
}

#define COMBINE(name, result)                                                          \
    HIDDEN void ferrywire_long_double_##name(long double *total, const long double *part, \
                                             size_t count) {                           \
        for (size_t at = 0; at < count; at++) {                                        \
            long double a = total[at], b = part[at];                                   \
            total[at] = (result);                                                      \
        }                                                                              \
    }

COMBINE(sum, a + b)
COMBINE(product, a * b)
COMBINE(min, a < b || b != b ? a : b)
COMBINE(max, a > b || b != b ? a : b)
