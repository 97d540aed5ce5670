/* The native core: reads, checks, decodes and places many chunks without the GIL.
 *
 * It explains nothing. At any surprise it declines the band, and Python reads that band again.
 * formats/chunk_map.py describes the arrays, and engine/native.py is the only caller.
 */
#ifndef FASTPIPE_CORE_H
#define FASTPIPE_CORE_H

#define _GNU_SOURCE 1
#define _DARWIN_C_SOURCE 1
#define _FILE_OFFSET_BITS 64
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/stat.h>

enum { MOST_AXES = 8, MOST_FILTERS = 4, LONGEST_PATH = 4096 };
enum Where { IN_ROWS, IN_TABLE, IN_ZIP, IN_FILES, IN_SHARDS_INDEX_FIRST, IN_SHARDS_INDEX_LAST };
/* In the order of FILTERS. The compressors come first. */
enum Filter { ZSTD, BLOSC, LZ4, ZLIB, GZIP, LZF, SHUFFLE, CRC32C, FLETCHER32, FILTER_COUNT };
enum { LEFT_ROW = -1 }; /* a take leaves such a row as it is, and clears one below this */

typedef struct {
    enum Where where;
    int rank, filter_count;
    enum Filter filters[MOST_FILTERS];
    int64_t shape[MOST_AXES], chunk[MOST_AXES];
    int64_t grid[MOST_AXES];       /* chunks along each axis */
    int64_t shard_grid[MOST_AXES]; /* the same within one shard; all ones without shards */
    int64_t chunks_per_band, chunks_per_shard;
    size_t item_bytes, row_bytes, chunk_bytes, swap;
    char *path; /* of the one file, or the prefix of many */
    char **suffixes;
    int64_t size, modified, start;
    int64_t *table;
    uint64_t *sound_shards; /* by shard number: a hash of the file whose index passed its check */
    size_t sound_count;
} Array;

/* A band's rows go to pages of an arena, which need not be neighbours. */
typedef struct {
    uint8_t *arena;
    const int64_t *pages; /* the arena row at which each starts */
    int64_t page_rows, rows;
    size_t row_bytes;
} Destination;

typedef struct {
    uint8_t *bytes;
    size_t size;
} Buffer;

/* What one thread keeps from job to job. No file stays open between jobs. */
typedef struct {
    Buffer buffers[2];
    void *zstd, *inflater;
    int file;
    struct stat status;
    char path[LONGEST_PATH];
} Scratch;

/* One chunk's bytes in the open file. */
typedef struct {
    int64_t start, length;
    uint64_t skipped; /* a bit for each filter that was not applied */
} Extent;

/* The codecs of our dependencies. Python fills in their addresses. */
typedef struct {
    void *(*zstd_create)(void);
    size_t (*zstd_free)(void *);
    size_t (*zstd)(void *, void *, size_t, const void *, size_t);
    int (*blosc)(const void *, void *, size_t, int);
    int (*lz4)(const void *, void *, int, int);
    void *(*inflater_create)(void);
    void (*inflater_free)(void *);
    int (*zlib)(void *, const void *, size_t, void *, size_t, size_t *, size_t *);
    int (*gzip)(void *, const void *, size_t, void *, size_t, size_t *, size_t *);
    unsigned (*lzf)(const void *, unsigned, void *, unsigned);
    uint32_t (*crc32)(uint32_t, const void *, size_t);
    uint32_t (*crc32c)(const uint8_t *, size_t);
} Codecs;

extern Codecs codecs;

static inline uint64_t little_endian(const uint8_t *bytes, int width) {
    uint64_t value = 0;
    for (int at = 0; at < width; at++) value |= (uint64_t)bytes[at] << 8 * at;
    return value;
}

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

/* read.c */
uint8_t *room_in(Buffer *buffer, size_t size);
bool read_at(const Scratch *scratch, void *out, size_t length, int64_t start);
bool fill_band(Scratch *scratch, const Array *array, int64_t band, const Destination *to);
void close_file(Scratch *scratch);

/* decode.c */
const uint8_t *decode_chunk(Scratch *scratch, const Array *array, Extent extent, uint8_t *target);
void swap_bytes(uint8_t *bytes, size_t size, size_t width);

/* place.c */
void place_chunk(const Array *array, const int64_t *position, const uint8_t *chunk,
                 const Destination *to);
void take_rows(const uint8_t *arena, const int64_t *rows, size_t count, size_t row_bytes,
               uint8_t *out, bool past_cache);

#endif
