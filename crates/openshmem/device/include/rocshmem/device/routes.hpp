// Puts, gets and atomics, by whichever route reaches their target.
#pragma once

#include "../mlx5.hpp"
#include "copy.hpp"
#include "handles.hpp"
#include "ring.hpp"

namespace ferrywire::device {

// Whether a group's threads share the work of a transfer. If not, its first thread posts one command.
FERRYWIRE_DEVICE bool is_shared_work(const Target &target, const void *local, u64 bytes) {
    if (target.route() == Route::Proxy) return bytes > STAGE_BYTES && !is_in_heap(target.state(), local, bytes);
    return target.route() == Route::Mapped;
}

FERRYWIRE_OUT_OF_LINE bool post_put(Place place, Target target, const void *source, u64 bytes, bool is_blocking) {
    Context &context = *target.context;
    if (target.route() == Route::Nic) {
        return place.rank == 0 && mlx5::put(context, target.pe, target.offset, source, bytes);
    }
    char *from = const_cast<char *>(static_cast<const char *>(source));
    // Copying a small source aside spares a blocking put its wait.
    bool is_small = bytes <= (is_blocking ? STAGE_BYTES : 8);
    if (bytes > 8 && (is_small || !is_in_heap(context.state, source, bytes))) {
        ring::post_staged(place, context, Op::PutStaged, target.pe, target.offset, from, bytes);
        return false;
    }
    if (place.rank != 0) return false;
    ring::Request request{is_small ? Op::PutValue : Op::Put, target.pe, target.offset, bytes};
    if (is_small) request.value = pack(from, bytes);
    else request.local = heap_offset(context.state, source);
    ring::post(context, request);
    return !is_small;
}

FERRYWIRE_OUT_OF_LINE bool post_get(Place place, Target target, void *dest, u64 bytes) {
    Context &context = *target.context;
    if (target.route() == Route::Nic) {
        return place.rank == 0 && mlx5::get(context, target.pe, target.offset, dest, bytes);
    }
    if (!is_in_heap(context.state, dest, bytes)) {
        ring::post_staged(place, context, Op::GetStaged, target.pe, target.offset, static_cast<char *>(dest), bytes);
        return false;
    }
    if (place.rank != 0) return false;
    ring::post(context, {Op::Get, target.pe, target.offset, bytes, heap_offset(context.state, dest)});
    return true;
}

// One thread's part of a put. It tells the group's first whether `source` is in use until a quiet.
FERRYWIRE_DEVICE bool start_put(Place place, Target target, const void *source, u64 bytes, bool is_blocking = false) {
    if (bytes == 0) return false;
    if (target.route() != Route::Mapped) return post_put(place, target, source, bytes, is_blocking);
    copy(place, target.mapped(), static_cast<const char *>(source), bytes);
    return false;
}

// The same of a get, and whether `dest` has its bytes only after a quiet.
FERRYWIRE_DEVICE bool start_get(Place place, Target target, void *dest, u64 bytes) {
    if (bytes == 0) return false;
    if (target.route() != Route::Mapped) return post_get(place, target, dest, bytes);
    copy(place, static_cast<char *>(dest), target.mapped(), bytes);
    return false;
}

// The release puts the caller's earlier puts first, and those of threads that it has synchronised with.
template <Order order, class Word>
FERRYWIRE_DEVICE Word mapped_atomic(Word *word, AtomicOp op, Word value, Word compare) {
    switch (op) {
        case AtomicOp::Load: return load<Acquire, System>(word);
        case AtomicOp::Swap: return exchange<order, System>(word, value);
        case AtomicOp::CompareSwap: return compare_swap<order, System>(word, compare, value);
        case AtomicOp::Add: return fetch_add<order, System>(word, value);
        case AtomicOp::And: return fetch_and<order, System>(word, value);
        case AtomicOp::Or: return fetch_or<order, System>(word, value);
        case AtomicOp::Xor: return fetch_xor<order, System>(word, value);
    }
    return 0;
}

FERRYWIRE_OUT_OF_LINE u64 post_atomic(Target target, u32 width, AtomicOp op, u64 value, u64 compare, bool fetches) {
    Context &context = *target.context;
    if (context.state->atomics == Atomics::Nic) {
        return mlx5::atomic(context, target.pe, target.offset, width, op, value, compare, fetches);
    }
    Op command = fetches ? Op::FetchAtomic : Op::Atomic;
    return ring::post(context, {command, target.pe, target.offset, width, 0, op, value, compare});
}

template <class Word>
FERRYWIRE_DEVICE Word apply_atomic(Target target, AtomicOp op, Word value, Word compare, bool fetches) {
    if (target.state()->atomics != Atomics::Gpu) return post_atomic(target, sizeof(Word), op, value, compare, fetches);
    Word *word = reinterpret_cast<Word *>(target.mapped());
    return fetches ? mapped_atomic<AcquireRelease>(word, op, value, compare)
                   : mapped_atomic<Release>(word, op, value, compare);
}

// Waits for the context's commands to one PE, or to all if `pe` is -1. The ring completes in order,
// so there the two are the same.
FERRYWIRE_OUT_OF_LINE void complete(Context &context, int pe = -1) {
    if (context.commands) ring::quiet(context);
    if (context.nic && pe < 0) mlx5::quiet(context);
    if (context.nic && pe >= 0) mlx5::quiet(context, pe);
}

}  // namespace ferrywire::device
