/* Undoing all of a chunk's filters. A result of any other size than the expected one is refused. */
#include "core.h"

#include <string.h>

enum { CHECKSUM = 4 };

Codecs codecs;

/* Blosc trusts its header, so it is shown only one that fits the data. */
bool blosc_fits(const uint8_t *header, size_t length, size_t size) {
    return little_endian(header + 4, 4) == size && little_endian(header + 12, 4) == length;
}

static bool decompress(Scratch *scratch, enum Filter filter, const uint8_t *data, size_t length,
                       uint8_t *out, size_t size) {
    size_t used = 0, made = 0;
    switch (filter) {
    case ZSTD:
        if (!scratch->zstd) scratch->zstd = codecs.zstd_create();
        return scratch->zstd && codecs.zstd(scratch->zstd, out, size, data, length) == size;
    case BLOSC:
        return length > BLOSC_HEADER && blosc_fits(data, length, size) &&
               codecs.blosc(data, out, size, 1) == (int)size;
    case LZ4:
        return length > 4 && little_endian(data, 4) == size &&
               codecs.lz4(data + 4, out, (int)length - 4, (int)size) == (int)size;
    case LZF:
        return length && codecs.lzf(data, (unsigned)length, out, (unsigned)size) == size;
    default:
        if (!scratch->inflater) scratch->inflater = codecs.inflater_create();
        return scratch->inflater &&
               !(filter == ZLIB ? codecs.zlib : codecs.gzip)(scratch->inflater, data, length, out,
                                                             size, &used, &made) &&
               used == length && made == size;
    }
}

/* Inlined with a constant width, which lets the compiler vectorise it. */
static inline void interleave(const uint8_t *restrict planes, uint8_t *restrict out, size_t count,
                              size_t width) {
    for (size_t item = 0; item < count; item++)
        for (size_t byte = 0; byte < width; byte++)
            out[item * width + byte] = planes[byte * count + item];
}

static void unshuffle(const uint8_t *data, uint8_t *out, size_t length, size_t width) {
    size_t count = length / width;
    if (width == 2) interleave(data, out, count, 2);
    else if (width == 4) interleave(data, out, count, 4);
    else if (width == 8) interleave(data, out, count, 8);
    else interleave(data, out, count, width);
    memcpy(out + count * width, data + count * width, length % width);
}

/* HDF5's variant: big-endian words, and sums that are 0 only if every word is. */
static uint32_t fletcher32(const uint8_t *data, size_t length) {
    uint64_t low = 0, high = 0;
    for (size_t at = 0; at < length;) {
        for (size_t end = at + (size_t)least((int64_t)(length - at), 1 << 20); at < end; at += 2)
            high += low += (uint64_t)data[at] << 8 | (at + 1 < length ? data[at + 1] : 0u);
        low = low ? (low - 1) % 65535 + 1 : 0;
        high = high ? (high - 1) % 65535 + 1 : 0;
    }
    return (uint32_t)(high << 16 | low);
}

void swap_bytes(uint8_t *bytes, size_t size, size_t width) {
    for (size_t at = 0; width && at + width <= size; at += width)
        for (uint8_t *low = bytes + at, *high = low + width - 1; low < high; low++, high--) {
            uint8_t kept = *low;
            *low = *high;
            *high = kept;
        }
}

static const uint8_t *undo_filters(Scratch *scratch, const Array *array, Extent extent,
                                   uint8_t *target) {
    enum Filter filters[MOST_FILTERS];
    size_t sizes[MOST_FILTERS], size = array->chunk_bytes, length = (size_t)extent.length;
    int count = 0;
    bool is_compressed = false;
    for (int at = 0; at < array->filter_count; at++) {
        enum Filter filter = array->filters[at];
        if (extent.skipped >> at & 1 || (filter == SHUFFLE && array->item_bytes == 1)) continue;
        if (filter < SHUFFLE && is_compressed) return NULL; /* the size between is not known */
        is_compressed |= filter < SHUFFLE;
        filters[count] = filter;
        sizes[count++] = size;
        size += filter > SHUFFLE ? CHECKSUM : 0;
    }
    if (is_compressed ? length > size + size / 4 + 65536 : length != size) return NULL;
    int spare = SPARE;
    const uint8_t *data = extent.memory;
    if (!data) {
        uint8_t *room = target && !count ? target : room_in(&scratch->buffers[STORED], length);
        if (!room || !read_at(scratch, room, length, extent.start)) return NULL;
        data = room;
    }
    while (count--) {
        enum Filter filter = filters[count];
        if (filter > SHUFFLE) {
            if (length < CHECKSUM) return NULL;
            length -= CHECKSUM;
            uint32_t sum =
                filter == CRC32C ? codecs.crc32c(data, length) : fletcher32(data, length);
            if (sum != little_endian(data + length, CHECKSUM)) return NULL;
            continue;
        }
        size = filter == SHUFFLE ? length : sizes[count];
        uint8_t *out = target && !count ? target : room_in(&scratch->buffers[spare], size);
        if (!out) return NULL;
        if (filter == SHUFFLE) unshuffle(data, out, length, array->item_bytes);
        else if (!decompress(scratch, filter, data, length, out, size)) return NULL;
        data = out, length = size, spare = spare == SPARE ? STORED : SPARE;
    }
    return data;
}

/* The chunk's values in their stored byte order, or NULL. They are in `target` if that is given. */
const uint8_t *decode_chunk(Scratch *scratch, const Array *array, Extent extent, uint8_t *target) {
    const uint8_t *values = undo_filters(scratch, array, extent, target);
    return values && target && values != target ? memcpy(target, values, array->chunk_bytes)
                                                : values;
}
