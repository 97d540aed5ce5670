/* Reading some rows of one band: from its chunks, from a file of plain rows, or from its copy. */
#include "core.h"

#include <sys/uio.h>
#include <time.h>

enum {
    MOST_PLACED = 1 << 20, /* bytes of a chunk that wait to be put in their rows */
    COPY_CHECK = 8,
    CHECKED_STEP = 256 << 10, /* so much is still in the core's cache once it has been read */
    TOUCH_SECONDS = 3600,
};

static uint8_t *target_of(const Array *array, Runs runs, int64_t row) {
    return runs.out + (size_t)row * array->row_bytes;
}

static bool fill_from_rows(Scratch *scratch, const Array *array, Runs runs) {
    if (!open_unchanged(scratch, array)) return false;
    for (const Run *run = runs.begin, *next; run < runs.end; run = next) {
        /* A long window crosses bands, and is still one read. */
        int64_t row = run->band * array->band_rows + run->first, count = run->count;
        for (next = run + 1; next < runs.end && next->to == run->to + count &&
                             next->band * array->band_rows + next->first == row + count;)
            count += next++->count;
        if (!read_at(scratch, target_of(array, runs, run->to), (size_t)count * array->row_bytes,
                     array->start + row * (int64_t)array->row_bytes))
            return false;
    }
    return true;
}

/* formats/decoded_dir.py has the layout: blocks of rows, each followed by its check. */
static bool read_checked(const Scratch *scratch, int64_t key, int64_t block, int64_t stride,
                         uint8_t *out, int64_t size) {
    uint8_t check[COPY_CHECK];
    uint32_t sum = 0;
    for (int64_t at = 0, part; at < size; at += part) {
        part = least(size - at, CHECKED_STEP);
        struct iovec into[] = {{out + at, (size_t)part}, {check, COPY_CHECK}};
        if (preadv(scratch->file, into, 2, block * stride + at) != part + COPY_CHECK) return false;
        sum = codecs.crc32(sum, out + at, (size_t)part);
    }
    return size > 0 &&
           (little_endian(check, COPY_CHECK) ^ (uint64_t)key) == ((uint64_t)block << 32 | sum);
}

static bool fill_from_copy(Scratch *scratch, const Array *array, Runs runs) {
    int64_t band = runs.begin->band, sharing = greatest(array->start, 1);
    if (!runs.begin->key || !open_numbered(scratch, array, band / sharing, 0)) return false;
    int64_t rows = array->chunk[0], stride = (int64_t)array->chunk_bytes + COPY_CHECK;
    int64_t row_bytes = (int64_t)array->row_bytes, held = -1, size = 0;
    uint8_t *values = room_in(&scratch->buffers[BLOCK], array->chunk_bytes);
    for (const Run *run = runs.begin; values && run < runs.end; run++)
        for (int64_t done = 0, part; done < run->count; done += part) {
            int64_t block = band % sharing + (run->first + done) / rows;
            int64_t skipped = (run->first + done) % rows;
            uint8_t *out = target_of(array, runs, run->to + done);
            part = least(run->count - done, rows - skipped);
            if (part == rows) { /* a whole block goes straight to its place */
                if (!read_checked(scratch, run->key, block, stride, out, part * row_bytes))
                    return false;
                continue;
            }
            if (block != held) {
                size = least(stride, scratch->status.st_size - block * stride) - COPY_CHECK;
                if (!read_checked(scratch, run->key, block, stride, values, size)) return false;
                held = block;
            }
            if ((skipped + part) * row_bytes > size) return false;
            copy_out(out, values + skipped * row_bytes, (size_t)(part * row_bytes));
        }
    /* The folder evicts by the time of last use. */
    if (time(NULL) - scratch->status.st_mtime > TOUCH_SECONDS) futimens(scratch->file, NULL);
    return values;
}

/* `count` rows from row `first` of a chunk that holds only a part of each. */
static bool place_from(Scratch *scratch, const Array *array, const int64_t *position, Chunk *chunk,
                       int64_t first, int64_t count, uint8_t *out) {
    size_t width = array->chunk_bytes / (size_t)array->chunk[0];
    if (chunk->way == DECODED) {
        if (!chunk->values) chunk->values = decode_chunk(scratch, array, chunk->extent, NULL);
        if (chunk->values)
            place_rows(array, position, chunk->values + (size_t)first * width, count, out);
        return chunk->values;
    }
    for (int64_t done = 0, part; done < count; done += part) {
        part = least(count - done, MOST_PLACED / (int64_t)width + 1);
        uint8_t *rows = room_in(&scratch->buffers[ROWS], (size_t)part * width);
        if (!rows || !read_part(scratch, array, chunk, (size_t)(first + done) * width,
                                (size_t)part * width, rows))
            return false;
        place_rows(array, position, rows, part, out + (size_t)done * array->row_bytes);
    }
    return true;
}

static bool fill_from_chunk(Scratch *scratch, const Array *array, const int64_t *position,
                            int64_t number, Runs runs, bool ascends) {
    Extent extent;
    Chunk chunk;
    if (!locate(scratch, array, position, number, &extent)) return false;
    plan_chunk(scratch, array, extent, ascends, &chunk);
    bool has_whole_rows = array->chunks_per_band == 1 &&
                          array->chunk_bytes == (size_t)array->chunk[0] * array->row_bytes;
    for (const Run *run = runs.begin; run < runs.end; run++) {
        /* Counted from the chunk's first row. A band may begin in the chunk before. */
        int64_t start = run->band * array->band_rows + run->first - position[0] * array->chunk[0];
        int64_t first = greatest(start, 0);
        int64_t count = least(start + run->count, array->chunk[0]) - first;
        if (count <= 0) continue;
        uint8_t *out = target_of(array, runs, run->to + first - start);
        if (has_whole_rows ? !read_part(scratch, array, &chunk, (size_t)first * array->row_bytes,
                                        (size_t)count * array->row_bytes, out)
                           : !place_from(scratch, array, position, &chunk, first, count, out))
            return false;
    }
    return finish_chunk(scratch, array, &chunk);
}

static bool fill_from_chunks(Scratch *scratch, const Array *array, Runs runs) {
    int64_t top = runs.begin->band * array->band_rows, low = INT64_MAX, high = 0;
    bool ascends = true;
    for (const Run *run = runs.begin; run < runs.end; run++) {
        ascends &= top + run->first >= high;
        low = least(low, top + run->first), high = greatest(high, top + run->first + run->count);
    }
    for (int64_t outer = low / array->chunk[0]; outer * array->chunk[0] < high; outer++) {
        int64_t position[MOST_AXES] = {outer};
        for (int64_t number = 0; number < array->chunks_per_band; number++) {
            if (!fill_from_chunk(scratch, array, position, outer * array->chunks_per_band + number,
                                 runs, ascends))
                return false;
            for (int axis = array->rank - 1; axis && ++position[axis] == array->grid[axis]; axis--)
                position[axis] = 0;
        }
    }
    return true;
}

/* The runs are of one band, unless the array is a file of plain rows. */
bool fill_band(Scratch *scratch, const Array *array, Runs runs) {
    if (array->where == IN_COPIES) return fill_from_copy(scratch, array, runs);
    for (const Run *run = runs.begin; run < runs.end; run++)
        if (run->band > array->shape[0] / array->band_rows ||
            run->band * array->band_rows + run->first + run->count > array->shape[0])
            return false;
    if (!(array->where == IN_ROWS ? fill_from_rows : fill_from_chunks)(scratch, array, runs))
        return false;
    finish_copies();
    for (const Run *run = runs.begin; array->swap && run < runs.end; run++)
        swap_bytes(target_of(array, runs, run->to), (size_t)run->count * array->row_bytes,
                   array->swap);
    return true;
}
