/* What the test cases share. Every case runs on any number of ranks. */
#include <shmemx.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

extern int me, ranks, next, previous;
/* The number after `=` in a case's name, or 0. */
extern size_t parameter;

void add_case(const char *name, void (*run)(void));
void failed(const char *file, int line, const char *condition);

#define CHECK(condition) ((condition) ? (void)0 : failed(__FILE__, __LINE__, #condition))

#define CASE(name)                                              \
    static void case_##name(void);                              \
    __attribute__((constructor)) static void add_##name(void) { \
        add_case(#name, case_##name);                           \
    }                                                           \
    static void case_##name(void)

/* Runs `body` on zeroed memory of the heap, then of the executable. */
#define ARENA_BYTES (1 << 18)
void on_each_kind_of_memory(void (*body)(void *));

/* The CPU cannot touch a heap on a GPU, so the cases reach symmetric memory through these. */
int heap_is_on_gpu(void);
void choose_gpu_before_init(void);
void *copy_anywhere(void *to, const void *from, size_t len);
#define AT(place) (*(__typeof__(&(place)))copy_anywhere(&(__typeof__(place)){0}, &(place), sizeof(place)))
#define SET(place, value) copy_anywhere(&(place), &(__typeof__(place)){value}, sizeof(place))

/* Bytes that differ with the seed and the position. */
void fill(void *bytes, size_t len, uint64_t seed);
int is_filled(const void *bytes, size_t len, uint64_t seed);

#define BITWISE_WORDS(X) \
    X(uint, unsigned) X(ulong, unsigned long) X(ulonglong, unsigned long long) \
    X(int32, int32_t) X(int64, int64_t) X(uint32, uint32_t) X(uint64, uint64_t)
#define WORDS(X) \
    BITWISE_WORDS(X) X(int, int) X(long, long) X(longlong, long long) X(size, size_t) \
    X(ptrdiff, ptrdiff_t)
#define SMALL_BITWISE(X) \
    X(uchar, unsigned char) X(ushort, unsigned short) X(int8, int8_t) X(int16, int16_t) \
    X(uint8, uint8_t) X(uint16, uint16_t)
#define FLOATS(X) X(float, float) X(double, double)
#define RMA_TYPES(X) \
    WORDS(X) SMALL_BITWISE(X) FLOATS(X) X(char, char) X(schar, signed char) X(short, short) \
    X(longdouble, long double)
