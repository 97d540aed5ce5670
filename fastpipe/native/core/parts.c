/* Reading parts of a chunk's decoded bytes, with as little work and memory as its codec allows.
 *
 * Uncompressed bytes are read by range, and Blosc's by block. A large zstd chunk is streamed, so
 * that it needs no buffer of its own size. Any other chunk is decoded whole, on the first read.
 */
#include "core.h"

#include <string.h>

enum {
    BLOSC_AS_IS = 0x2, /* a flag: compression did not pay, so plain bytes follow the header */
    BLOSC_RESERVED = 0x8,
    BLOSC_OFFSET = 4,          /* the header is followed by each block's offset */
    BLOSC_BLOCK_OVERHEAD = 4096, /* more than a block can grow by */
    LEAST_STREAMED = 4 << 20,
    STREAM_STEP = 128 << 10,
    ZSTD_RESET_SESSION = 1,
};

static size_t block_bytes(const Chunk *chunk) { return little_endian(chunk->header + 8, 4); }

static void plan_blosc(const Scratch *scratch, const Array *array, Chunk *chunk) {
    const uint8_t *header = chunk->header;
    size_t size = array->chunk_bytes, length = (size_t)chunk->extent.length;
    if (length <= BLOSC_HEADER ||
        !read_at(scratch, chunk->header, BLOSC_HEADER, chunk->extent.start) ||
        !blosc_fits(header, length, size) ||
        /* Blosc itself asks for these: a version, flags, an item size and a block size. */
        header[0] != 2 || header[2] & BLOSC_RESERVED || !header[3] ||
        block_bytes(chunk) - 1 >= size)
        return;
    if (!(header[2] & BLOSC_AS_IS)) chunk->way = BLOCKS, chunk->held_block = -1;
    else if (length == size + BLOSC_HEADER)
        chunk->way = RANGES, chunk->extent.start += BLOSC_HEADER;
}

/* Chooses the way. `ascends` promises that each part will begin at or after the last one's end. */
void plan_chunk(Scratch *scratch, const Array *array, Extent extent, bool ascends, Chunk *chunk) {
    *chunk = (Chunk){.way = DECODED, .extent = extent};
    int count = 0;
    enum Filter only = FILTER_COUNT;
    for (int at = 0; at < array->filter_count; at++)
        if (!(extent.skipped >> at & 1) && (array->filters[at] != SHUFFLE || array->item_bytes > 1))
            only = array->filters[at], count++;
    if (!count && (size_t)extent.length == array->chunk_bytes) chunk->way = RANGES;
    if (count == 1 && only == BLOSC) plan_blosc(scratch, array, chunk);
    if (count == 1 && only == ZSTD && ascends && array->chunk_bytes > LEAST_STREAMED) {
        if (!scratch->zstd) scratch->zstd = codecs.zstd_create();
        if (scratch->zstd && !codecs.zstd_reset(scratch->zstd, ZSTD_RESET_SESSION))
            chunk->way = STREAMED;
    }
}

static void put_little_endian(uint8_t *bytes, size_t value) {
    for (int at = 0; at < 4; at++) bytes[at] = (uint8_t)(value >> 8 * at);
}

/* Wraps one block as a Blosc chunk of its own, so that Blosc's usual checks cover it. `out` has
 * room for a full block. */
static bool decode_block(Scratch *scratch, const Array *array, const Chunk *chunk, size_t block,
                         uint8_t *out) {
    size_t full = block_bytes(chunk), front = BLOSC_HEADER + BLOSC_OFFSET;
    size_t size = (size_t)least((int64_t)full, (int64_t)(array->chunk_bytes - block * full));
    size_t count = (array->chunk_bytes + full - 1) / full, known = block + 1 < count ? 2 : 1;
    int64_t first = (int64_t)(BLOSC_HEADER + count * BLOSC_OFFSET), end = chunk->extent.length;
    uint8_t offsets[2 * BLOSC_OFFSET] = {0};
    if (first > end || !read_at(scratch, offsets, known * BLOSC_OFFSET,
                                chunk->extent.start + BLOSC_HEADER + (int64_t)block * BLOSC_OFFSET))
        return false;
    int64_t start = (int64_t)little_endian(offsets, BLOSC_OFFSET);
    int64_t next = (int64_t)little_endian(offsets + BLOSC_OFFSET, BLOSC_OFFSET);
    if (start < first || start >= end) return false;
    /* Blocks that were compressed on several threads lie in any order. */
    end = least(next > start ? least(next, end) : end,
                start + (int64_t)size + BLOSC_BLOCK_OVERHEAD);
    size_t length = (size_t)(end - start);
    uint8_t *wrapped = room_in(&scratch->buffers[STORED], front + length);
    if (!wrapped || !read_at(scratch, wrapped + front, length, chunk->extent.start + start))
        return false;
    memcpy(wrapped, chunk->header, BLOSC_HEADER);
    put_little_endian(wrapped + 4, size);
    put_little_endian(wrapped + 12, front + length);
    put_little_endian(wrapped + BLOSC_HEADER, front);
    return codecs.blosc(wrapped, out, full, 1) == (int)size;
}

static bool read_blocks(Scratch *scratch, const Array *array, Chunk *chunk, size_t start,
                        size_t size, uint8_t *out) {
    size_t full = block_bytes(chunk);
    uint8_t *held = room_in(&scratch->buffers[BLOCK], full);
    for (size_t part; size; start += part, size -= part, out += part) {
        size_t block = start / full, skipped = start % full;
        part = (size_t)least((int64_t)size, (int64_t)(full - skipped));
        if (chunk->held_block != (int64_t)block &&
            !(held && decode_block(scratch, array, chunk, block, held)))
            return false;
        chunk->held_block = (int64_t)block;
        copy_out(out, held + skipped, part);
    }
    return true;
}

/* One call of zstd, with more input read if it has none. False once it cannot go on. */
static bool stream_step(Scratch *scratch, Chunk *chunk, Stream *out) {
    Stream *in = &chunk->input;
    if (in->used == in->size && chunk->extent.length) {
        *in = (Stream){room_in(&scratch->buffers[STORED], STREAM_STEP),
                       (size_t)least(STREAM_STEP, chunk->extent.length), 0};
        if (!in->bytes || !read_at(scratch, in->bytes, in->size, chunk->extent.start)) return false;
        chunk->extent.start += (int64_t)in->size, chunk->extent.length -= (int64_t)in->size;
    }
    size_t before = in->used + out->used;
    chunk->zstd_hint = codecs.zstd_stream(scratch->zstd, out, in);
    return chunk->zstd_hint < SIZE_MAX / 2 /* an error is a huge number */ &&
           in->used + out->used > before;
}

/* Decodes up to the byte `end`: into `out`, or else to nowhere. */
static bool stream_to(Scratch *scratch, Chunk *chunk, size_t end, uint8_t *out) {
    uint8_t *step = room_in(&scratch->buffers[BLOCK], STREAM_STEP);
    while (step && chunk->streamed < end) {
        Stream made = {step, (size_t)least(STREAM_STEP, (int64_t)(end - chunk->streamed)), 0};
        if (!stream_step(scratch, chunk, &made)) return false;
        if (out) copy_out(out, step, made.used), out += made.used;
        chunk->streamed += made.used;
    }
    return step;
}

/* The bytes come in their stored order. */
bool read_part(Scratch *scratch, const Array *array, Chunk *chunk, size_t start, size_t size,
               uint8_t *out) {
    if (chunk->way == RANGES)
        return read_at(scratch, out, size, chunk->extent.start + (int64_t)start);
    if (size == array->chunk_bytes && !chunk->values &&
        (chunk->way == DECODED || size <= LEAST_STREAMED)) {
        chunk->way = DECODED; /* a later run of the same rows copies them from `out` */
        return (chunk->values = decode_chunk(scratch, array, chunk->extent, out));
    }
    if (chunk->way == BLOCKS) return read_blocks(scratch, array, chunk, start, size, out);
    if (chunk->way == STREAMED)
        return stream_to(scratch, chunk, start, NULL) &&
               stream_to(scratch, chunk, start + size, out);
    if (!chunk->values && !(chunk->values = decode_chunk(scratch, array, chunk->extent, NULL)))
        return false;
    copy_out(out, chunk->values + start, size);
    return true;
}

/* A stream is followed to its end, since only there do its checksum and its length show damage. */
bool finish_chunk(Scratch *scratch, const Array *array, Chunk *chunk) {
    if (chunk->way != STREAMED) return true;
    if (!stream_to(scratch, chunk, array->chunk_bytes, NULL)) return false;
    uint8_t extra;
    Stream beyond = {&extra, 1, 0};
    while (chunk->input.used < chunk->input.size || chunk->extent.length || chunk->zstd_hint)
        if (!stream_step(scratch, chunk, &beyond) || beyond.used) return false;
    return true;
}
