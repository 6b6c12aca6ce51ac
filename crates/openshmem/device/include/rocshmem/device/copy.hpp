// Copies by a group's own loads and stores.
#pragma once

#include "group.hpp"

namespace ferrywire::device {

template <class Word, u32 words> struct [[gnu::may_alias]] alignas(sizeof(Word) * words) Unit {
    Word word[words];
};

// Neighbouring threads take neighbouring units, so that their accesses coalesce.
template <class U> FERRYWIRE_DEVICE void copy_units(Place place, char *dest, const char *source, u64 bytes) {
    U *to = reinterpret_cast<U *>(dest);
    const U *from = reinterpret_cast<const U *>(source);
    u64 count = bytes / sizeof(U), step = place.size, i = place.rank;
    if constexpr (sizeof(U) == 16) {
        // Four loads in flight hide the memory's latency.
        for (; i + 3 * step < count; i += 4 * step) {
            U a = from[i], b = from[i + step], c = from[i + 2 * step], d = from[i + 3 * step];
            to[i] = a, to[i + step] = b, to[i + 2 * step] = c, to[i + 3 * step] = d;
        }
    }
    for (; i < count; i += step) to[i] = from[i];
}

// In the widest words that fit, so that a waiter never sees half of an element.
FERRYWIRE_OUT_OF_LINE void copy_words(Place place, char *dest, const char *source, u64 bytes) {
    u64 bits = reinterpret_cast<u64>(dest) | reinterpret_cast<u64>(source) | bytes;
    if (bits % 8 == 0) copy_units<Unit<u64, 1>>(place, dest, source, bytes);
    else if (bits % 4 == 0) copy_units<Unit<u32, 1>>(place, dest, source, bytes);
    else if (bits % 2 == 0) copy_units<Unit<unsigned short, 1>>(place, dest, source, bytes);
    else copy_units<Unit<u8, 1>>(place, dest, source, bytes);
}

FERRYWIRE_DEVICE void copy(Place place, char *dest, const char *source, u64 bytes) {
    u64 head = (16 - reinterpret_cast<u64>(dest) % 16) % 16;
    if (bytes >= head + 16 && reinterpret_cast<u64>(source + head) % 16 == 0) {
        u64 end = bytes - (bytes - head) % 16;
        if (head) copy_words(place, dest, source, head);
        copy_units<Unit<u32, 4>>(place, dest + head, source + head, end - head);
        dest += end, source += end, bytes -= end;
    }
    if (bytes) copy_words(place, dest, source, bytes);
}

// Up to eight bytes at any address, as the low bytes of a word.
FERRYWIRE_DEVICE u64 pack(const char *bytes, u64 count) {
    u64 word = 0;
    if (count == 8) __builtin_memcpy(&word, bytes, 8);
    else for (u64 i = 0; i < count; i++) word |= u64(u8(bytes[i])) << 8 * i;
    return word;
}

FERRYWIRE_DEVICE void unpack(char *bytes, u64 count, u64 word) {
    if (count == 8) __builtin_memcpy(bytes, &word, 8);
    else for (u64 i = 0; i < count; i++) bytes[i] = char(word >> 8 * i);
}

// One access to an aligned word of 1, 2, 4 or 8 bytes.
template <Order order> FERRYWIRE_DEVICE u64 load_word(const void *word, u32 width) {
    if (width == 8) return load<order, System>(static_cast<const u64 *>(word));
    if (width == 4) return load<order, System>(static_cast<const u32 *>(word));
    if (width == 2) return load<order, System>(static_cast<const unsigned short *>(word));
    return load<order, System>(static_cast<const u8 *>(word));
}

FERRYWIRE_DEVICE void store_word(void *word, u32 width, u64 value) {
    if (width == 8) store<Relaxed, System>(static_cast<u64 *>(word), value);
    else if (width == 4) store<Relaxed, System>(static_cast<u32 *>(word), value);
    else if (width == 2) store<Relaxed, System>(static_cast<unsigned short *>(word), value);
    else store<Relaxed, System>(static_cast<u8 *>(word), value);
}

}  // namespace ferrywire::device
