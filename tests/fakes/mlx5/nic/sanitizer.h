/* Tells ThreadSanitizer, in a program that has it, what the NIC does to the sender's memory. Then a
 * request or a payload that a doorbell does not release is a race, and so is any use of their memory
 * that has not acquired the completion. */
#pragma once

__attribute__((weak)) void __tsan_acquire(void *word);
__attribute__((weak)) void __tsan_release(void *word);
__attribute__((weak)) void __tsan_read_range(void *address, unsigned long len);
__attribute__((weak)) void __tsan_write_range(void *address, unsigned long len);

#define SANITIZE(call, ...) (__tsan_##call ? __tsan_##call(__VA_ARGS__) : (void)0)
