/* Copying: a chunk's rows to their part of the array's rows, and cached rows to a batch. */
#include "core.h"

#include <string.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

enum { PREFETCHED_BYTES = 1536 }; /* the CPU's own prefetcher stops at each page's end */

typedef struct {
    size_t count, from, to; /* the last two are strides */
} Loop;

/* Inlined with a constant `run`, so that a chunk of one colour channel costs no calls. */
static inline void scatter(uint8_t *restrict out, const uint8_t *restrict in, Loop loop,
                           size_t run) {
    for (size_t at = 0; at < loop.count; at++) memcpy(out + at * loop.to, in + at * loop.from, run);
}

#if defined(__x86_64__) && defined(__GNUC__)
#include <tmmintrin.h>
#define HAS_SCATTER_CHANNEL

/* One colour of RGB pixels, as h5py's guessed chunks hold it: 16 values go to every third of 46
 * bytes. The bytes between them belong to the same row, so no other thread writes them. */
__attribute__((target("ssse3"))) static void scatter_channel(uint8_t *out, const uint8_t *in,
                                                             Loop pixels, Loop lines) {
    /* For the bytes from 0, 16 and 30 on: which value each takes, or -1 to stay as it is. */
    const __m128i orders[] = {
        _mm_setr_epi8(0, -1, -1, 1, -1, -1, 2, -1, -1, 3, -1, -1, 4, -1, -1, 5),
        _mm_setr_epi8(-1, -1, 6, -1, -1, 7, -1, -1, 8, -1, -1, 9, -1, -1, 10, -1),
        _mm_setr_epi8(10, -1, -1, 11, -1, -1, 12, -1, -1, 13, -1, -1, 14, -1, -1, 15),
    };
    for (size_t line = 0; line < lines.count; line++, out += lines.to, in += lines.from) {
        __builtin_prefetch(out + 8 * lines.to, 1);
        __builtin_prefetch(out + 8 * lines.to + 64, 1);
        size_t at = 0;
        for (; at + 16 <= pixels.count; at += 16) {
            __m128i values = _mm_loadu_si128((const __m128i *)(in + at)), kept[3];
            uint8_t *const parts[] = {out + 3 * at, out + 3 * at + 16, out + 3 * at + 30};
            for (int part = 0; part < 3; part++)
                kept[part] = _mm_and_si128(_mm_loadu_si128((const __m128i *)parts[part]),
                                           _mm_cmplt_epi8(orders[part], _mm_setzero_si128()));
            for (int part = 0; part < 3; part++)
                _mm_storeu_si128((__m128i *)parts[part],
                                 _mm_or_si128(kept[part], _mm_shuffle_epi8(values, orders[part])));
        }
        for (; at < pixels.count; at++) out[3 * at] = in[at];
    }
}
#endif

/* loops[0] is the innermost. */
static void copy_block(uint8_t *out, const uint8_t *in, const Loop *loops, int depth, size_t run) {
#ifdef HAS_SCATTER_CHANNEL
    if (depth == 2 && run == 1 && loops[0].from == 1 && loops[0].to == 3 &&
        __builtin_cpu_supports("ssse3")) {
        scatter_channel(out, in, loops[0], loops[1]);
        return;
    }
#endif
    if (depth == 0) {
        memcpy(out, in, run);
    } else if (depth > 1) {
        Loop outer = loops[depth - 1];
        for (size_t at = 0; at < outer.count; at++)
            copy_block(out + at * outer.to, in + at * outer.from, loops, depth - 1, run);
    } else if (run == 1) scatter(out, in, loops[0], 1);
    else if (run == 2) scatter(out, in, loops[0], 2);
    else if (run == 4) scatter(out, in, loops[0], 4);
    else if (run == 8) scatter(out, in, loops[0], 8);
    else scatter(out, in, loops[0], run);
}

/* `rows` are some consecutive ones of the chunk at `position`, and `out` as many whole rows. */
void place_rows(const Array *array, const int64_t *position, const uint8_t *rows, int64_t row_count,
                uint8_t *out) {
    Loop loops[MOST_AXES];
    int depth = 0;
    size_t run = array->item_bytes, from_stride = run, to_stride = run, corner = 0;
    for (int axis = array->rank - 1; axis >= 0; axis--) {
        int64_t first = axis ? position[axis] * array->chunk[axis] : 0;
        size_t count = (size_t)(axis ? least(array->chunk[axis], array->shape[axis] - first)
                                     : row_count);
        corner += (size_t)first * to_stride;
        if (axis && !depth && run == from_stride && run == to_stride) run *= count;
        else loops[depth++] = (Loop){count, from_stride, to_stride};
        from_stride *= (size_t)array->chunk[axis];
        to_stride *= (size_t)array->shape[axis];
    }
    copy_block(out + corner, rows, loops, depth, run);
}

/* A plain store first reads the line that it overwrites, and pushes the training step's data out
 * of the CPU's cache. These do neither. */
static void copy_past_cache(uint8_t *out, const uint8_t *in, size_t size) {
    size_t at = 0;
#ifdef __SSE2__
    at = (size_t)least((int64_t)(-(uintptr_t)out % 64), (int64_t)size);
    memcpy(out, in, at);
    for (; at + 64 <= size; at += 64) {
        __builtin_prefetch(in + least((int64_t)at + PREFETCHED_BYTES, (int64_t)size));
        for (size_t part = at; part < at + 64; part += 16)
            _mm_stream_si128((__m128i *)(out + part),
                             _mm_loadu_si128((const __m128i *)(in + part)));
    }
#endif
    memcpy(out + at, in + at, size - at);
}

/* For memory that will not be read soon. Call `finish_copies` before another thread looks. */
void copy_out(uint8_t *out, const uint8_t *in, size_t size) {
    if (size >= 4096) copy_past_cache(out, in, size);
    else memcpy(out, in, size);
}

void finish_copies(void) {
#ifdef __SSE2__
    _mm_sfence();
#endif
}

static inline void take_each(const uint8_t *arena, const int64_t *rows, size_t count, size_t size,
                             uint8_t *out, bool past_cache) {
    for (size_t at = 0; at < count; at++, out += size) {
        if (rows[at] < LEFT_ROW) memset(out, 0, size);
        else if (rows[at] == LEFT_ROW) continue;
        else if (past_cache) copy_past_cache(out, arena + (size_t)rows[at] * size, size);
        else memcpy(out, arena + (size_t)rows[at] * size, size);
    }
}

void take_rows(const uint8_t *arena, const int64_t *rows, size_t count, size_t row_bytes,
               uint8_t *out, bool past_cache) {
    if (row_bytes == 1) take_each(arena, rows, count, 1, out, false);
    else if (row_bytes == 4) take_each(arena, rows, count, 4, out, false);
    else if (row_bytes == 8) take_each(arena, rows, count, 8, out, false);
    else take_each(arena, rows, count, row_bytes, out, past_cache && row_bytes >= 1024);
}
