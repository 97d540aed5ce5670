/* Copying: a chunk to its part of a band's rows, and cached rows to a batch. */
#include "core.h"

#include <string.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

typedef struct {
    size_t count, from, to; /* the last two are strides */
} Loop;

/* Inlined with a constant `run`, so that a chunk of one colour channel costs no calls. */
static inline void scatter(uint8_t *restrict out, const uint8_t *restrict in, Loop loop,
                           size_t run) {
    for (size_t at = 0; at < loop.count; at++) memcpy(out + at * loop.to, in + at * loop.from, run);
}

/* loops[0] is the innermost. */
static void copy_block(uint8_t *out, const uint8_t *in, const Loop *loops, int depth, size_t run) {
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

void place_chunk(const Array *array, const int64_t *position, const uint8_t *chunk,
                 const Destination *to) {
    Loop loops[MOST_AXES];
    int depth = 0;
    size_t run = array->item_bytes, from_stride = run, to_stride = run, corner = 0;
    for (int axis = array->rank - 1; axis >= 0; axis--) {
        int64_t first = axis ? position[axis] * array->chunk[axis] : 0;
        size_t count = (size_t)least(array->chunk[axis], array->shape[axis] - first);
        corner += (size_t)first * to_stride;
        if (axis && !depth && run == from_stride && run == to_stride) run *= count;
        else loops[depth++] = (Loop){count, from_stride, to_stride};
        from_stride *= (size_t)array->chunk[axis];
        to_stride *= (size_t)array->shape[axis];
    }
    Loop *rows = &loops[depth - 1];
    bool are_whole = depth == 1 && run == rows->from && run == rows->to;
    for (int64_t row = 0, page = 0; row < to->rows; row += to->page_rows, page++) {
        rows->count = (size_t)least(to->page_rows, to->rows - row);
        copy_block(to->arena + (size_t)to->pages[page] * to->row_bytes + corner,
                   chunk + (size_t)row * rows->from, loops, are_whole ? 0 : depth,
                   are_whole ? run * rows->count : run);
    }
}

/* A plain store first reads the line that it overwrites, and pushes the training step's data out
 * of the CPU's cache. These do neither. */
static void copy_past_cache(uint8_t *out, const uint8_t *in, size_t size) {
    size_t at = 0;
#ifdef __SSE2__
    at = (size_t)least((int64_t)(-(uintptr_t)out % 64), (int64_t)size);
    memcpy(out, in, at);
    for (; at + 64 <= size; at += 64)
        for (size_t part = at; part < at + 64; part += 16)
            _mm_stream_si128((__m128i *)(out + part), _mm_loadu_si128((const __m128i *)(in + part)));
#endif
    memcpy(out + at, in + at, size - at);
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
#ifdef __SSE2__
    _mm_sfence();
#endif
}
