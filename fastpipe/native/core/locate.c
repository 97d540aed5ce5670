/* Finding a chunk's bytes in its file. */
#include "core.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { ZIP_HEADER = 30, ZIP_CRC_FOLLOWS = 0x8, INDEX_ENTRY = 16, CHECKSUM = 4 };

uint8_t *room_in(Buffer *buffer, size_t size) {
    if (buffer->size < size || !buffer->bytes) {
        free(buffer->bytes);
        buffer->size = size + size / 8 + 1; /* stored sizes vary a little */
        void *bytes; /* see `aligned_empty` in support/allocation.py */
        buffer->bytes = posix_memalign(&bytes, 64, buffer->size) ? NULL : bytes;
    }
    return buffer->bytes;
}

bool read_at(const Scratch *scratch, void *out, size_t length, int64_t start) {
    for (size_t done = 0; done < length;) {
        size_t wanted = (size_t)least((int64_t)(length - done), 1 << 30);
        ssize_t count = pread(scratch->file, (char *)out + done, wanted, start + (int64_t)done);
        if (count > 0) done += (size_t)count;
        else if (count == 0 || errno != EINTR) return false;
    }
    return true;
}

void close_file(Scratch *scratch) {
    if (scratch->file >= 0) close(scratch->file);
    scratch->file = -1;
}

bool open_file(Scratch *scratch, const char *path) {
    if (scratch->file >= 0 && strcmp(path, scratch->path) == 0) return true;
    close_file(scratch);
    /* Without O_NONBLOCK, a named pipe in a chunk's place would hang the open. */
    scratch->file = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (scratch->file >= 0 && !fstat(scratch->file, &scratch->status) &&
        S_ISREG(scratch->status.st_mode)) {
        strcpy(scratch->path, path);
        return true;
    }
    close_file(scratch);
    return false;
}

/* Offsets found in a file hold only until it is written again: see `Stamp.is_same_file`. */
bool open_unchanged(Scratch *scratch, const Array *array) {
    const struct stat *status = &scratch->status;
    return open_file(scratch, array->path) && status->st_size == array->size &&
           nanoseconds(status->st_mtim) == array->modified &&
           (status->st_ino == array->inode || nanoseconds(status->st_ctim) == array->changed);
}

bool open_numbered(Scratch *scratch, const Array *array, int64_t number, int64_t suffix) {
    char path[LONGEST_PATH], digits[20];
    char *end = stpcpy(path, array->path);
    int count = 0;
    do digits[count++] = (char)('0' + number % 10);
    while (number /= 10);
    while (count) *end++ = digits[--count];
    strcpy(end, array->suffixes[suffix]);
    return open_file(scratch, path);
}

/* Once an entry's name and checksum have held, its row holds minus the length of its header. */
static bool locate_in_zip(Scratch *scratch, int64_t *entry, Extent *extent) {
    int64_t check = __atomic_load_n(&entry[2], __ATOMIC_RELAXED);
    if (check >= 0) {
        uint8_t header[ZIP_HEADER];
        if (!read_at(scratch, header, ZIP_HEADER, entry[0]) || memcmp(header, "PK\3\4", 4))
            return false;
        uint32_t own = (uint32_t)little_endian(header + 14, 4); /* the header's copy of the CRC */
        if (own && own != (uint32_t)check && !(header[6] & ZIP_CRC_FOLLOWS)) return false;
        size_t name = little_endian(header + 26, 2), skip = name + little_endian(header + 28, 2);
        uint8_t *rest = room_in(&scratch->buffers[STORED], skip + (size_t)entry[1]);
        if (!rest || !read_at(scratch, rest, skip + (size_t)entry[1], entry[0] + ZIP_HEADER) ||
            codecs.crc32(0, rest, name) >> 1 != check >> 32 ||
            codecs.crc32(0, rest + skip, (size_t)entry[1]) != (uint32_t)check)
            return false;
        check = -(int64_t)(ZIP_HEADER + skip);
        __atomic_store_n(&entry[2], check, __ATOMIC_RELAXED);
    }
    extent->start -= check;
    return true;
}

static bool is_within(const uint8_t *entry, uint64_t first, uint64_t end) {
    uint64_t start = little_endian(entry, 8), length = little_endian(entry + 8, 8);
    return start >= first && start <= end && length <= end - start;
}

static bool is_absent(const uint8_t *entry) {
    return (little_endian(entry, 8) & little_endian(entry + 8, 8)) == UINT64_MAX;
}

/* The entry is read afresh each time, so a shard that was appended to is still read right. */
static bool locate_in_shard(Scratch *scratch, const Array *array, int64_t shard, int64_t inner,
                            Extent *extent) {
    int64_t size = scratch->status.st_size, entries = array->chunks_per_shard * INDEX_ENTRY;
    if (size < entries + CHECKSUM) return false;
    bool is_last = array->where == IN_SHARDS_INDEX_LAST;
    int64_t index_start = is_last ? size - entries - CHECKSUM : 0;
    uint64_t first = (uint64_t)(is_last ? 0 : entries + CHECKSUM);
    uint64_t end = (uint64_t)(is_last ? index_start : size), hash = 1;
    uint64_t facts[] = {(uint64_t)shard, (uint64_t)size, scratch->status.st_ino,
                        (uint64_t)nanoseconds(scratch->status.st_ctim)};
    for (int at = 0; at < 4; at++) hash = (hash ^ hash >> 29 ^ facts[at]) * 0x9E3779B97F4A7C15u;
    uint64_t *sound = &array->sound_shards[(size_t)shard % array->sound_count];
    if (__atomic_load_n(sound, __ATOMIC_RELAXED) != (hash |= 1)) {
        uint8_t *index = room_in(&scratch->buffers[STORED], (size_t)entries + CHECKSUM);
        if (!index || !read_at(scratch, index, (size_t)entries + CHECKSUM, index_start) ||
            codecs.crc32c(index, (size_t)entries) != little_endian(index + entries, CHECKSUM))
            return false;
        for (int64_t at = 0; at < entries; at += INDEX_ENTRY)
            if (!is_absent(index + at) && !is_within(index + at, first, end)) return false;
        __atomic_store_n(sound, hash, __ATOMIC_RELAXED);
    }
    uint8_t entry[INDEX_ENTRY];
    if (!read_at(scratch, entry, INDEX_ENTRY, index_start + inner * INDEX_ENTRY) ||
        !is_within(entry, first, end))
        return false;
    *extent = (Extent){(int64_t)little_endian(entry, 8), (int64_t)little_endian(entry + 8, 8), 0,
                       NULL};
    return true;
}

/* Opens the chunk's file. `number` counts chunks in C order. */
bool locate(Scratch *scratch, const Array *array, const int64_t *position, int64_t number,
            Extent *extent) {
    if (array->table) {
        int64_t *entry = array->table + 3 * number;
        *extent = (Extent){entry[0], entry[1], array->where == IN_ZIP ? 0 : (uint64_t)entry[2],
                           NULL};
        if (entry[0] < 0 || entry[1] <= 0 || entry[0] > array->size ||
            entry[1] > array->size - entry[0] || !open_unchanged(scratch, array))
            return false;
        return array->where != IN_ZIP || (entry[1] <= 2 * (int64_t)array->chunk_bytes + 65536 &&
                                          locate_in_zip(scratch, entry, extent));
    }
    int64_t suffix = 0, suffixes = 1, inner = position[0] % array->shard_grid[0];
    for (int axis = 1; axis < array->rank; axis++) {
        int64_t side = array->shard_grid[axis], across = (array->grid[axis] + side - 1) / side;
        suffix = suffix * across + position[axis] / side;
        suffixes *= across;
        inner = inner * side + position[axis] % side;
    }
    int64_t outer = position[0] / array->shard_grid[0];
    if (!open_numbered(scratch, array, outer, suffix)) return false;
    *extent = (Extent){.length = scratch->status.st_size};
    return array->where == IN_FILES ||
           locate_in_shard(scratch, array, outer * suffixes + suffix, inner, extent);
}
