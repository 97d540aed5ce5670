/* The native core: reads, checks, decodes and places many chunks without the GIL.
 *
 * It reports no errors. Where anything is not as expected it declines the band, and Python reads
 * that band again or explains the fault. chunk_map.py describes the arrays, and calls.py is the
 * only caller.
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

#ifdef __APPLE__
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif

enum { MOST_AXES = 8, MOST_FILTERS = 4, LONGEST_PATH = 4096 };
enum Where {
    IN_ROWS,
    IN_TABLE,
    IN_ZIP,
    IN_COPIES,
    IN_FILES,
    IN_SHARDS_INDEX_FIRST,
    IN_SHARDS_INDEX_LAST,
};
/* In the order of FILTERS. The compressors come first. */
enum Filter { ZSTD, BLOSC, LZ4, ZLIB, GZIP, LZF, SHUFFLE, CRC32C, FLETCHER32, FILTER_COUNT };
enum { BLOSC_HEADER = 16 };
enum { LEFT_ROW = -1 }; /* a take leaves such a row as it is, and clears one below this */

typedef struct {
    enum Where where;
    int rank, filter_count;
    enum Filter filters[MOST_FILTERS];
    int64_t shape[MOST_AXES], chunk[MOST_AXES];
    int64_t grid[MOST_AXES];       /* chunks along each axis */
    int64_t shard_grid[MOST_AXES]; /* the same within one shard; all ones without shards */
    int64_t band_rows, chunks_per_band, chunks_per_shard;
    size_t item_bytes, row_bytes, chunk_bytes, swap;
    char *path; /* of the one file, or the prefix of many */
    char **suffixes;
    int64_t size, modified, changed;
    int64_t start; /* of IN_ROWS in its file. IN_COPIES: the bands that share a file. */
    uint64_t inode;
    int64_t *table;
    uint64_t *sound_shards; /* by shard number: a hash of the file whose index passed its check */
    size_t sound_count;
} Array;

/* One row of a load's table: `count` rows from row `first` of a band go to row `to` onwards. */
typedef struct {
    int64_t source, band, first, count, to;
    int64_t key; /* of the band's copy in `decoded_dir` */
} Run;

/* The runs of one band, and the memory that they go to. */
typedef struct {
    const Run *begin, *end;
    uint8_t *out;
} Runs;

typedef struct {
    uint8_t *bytes;
    size_t size;
} Buffer;

enum { STORED, SPARE, BLOCK, ROWS, BUFFER_COUNT }; /* what a thread's buffers are for */

/* What one thread keeps from job to job. No file stays open between jobs. */
typedef struct {
    Buffer buffers[BUFFER_COUNT];
    void *zstd, *inflater;
    int file;
    struct stat status;
    char path[LONGEST_PATH];
} Scratch;

/* One chunk's stored bytes: in the open file, or in memory if `memory` is set. */
typedef struct {
    int64_t start, length;
    uint64_t skipped; /* a bit for each filter that was not applied */
    const uint8_t *memory;
} Extent;

/* zstd's ZSTD_inBuffer and ZSTD_outBuffer. */
typedef struct {
    uint8_t *bytes;
    size_t size, used;
} Stream;

/* A chunk that is open for reading parts of its decoded bytes. */
typedef struct {
    enum { DECODED, RANGES, BLOCKS, STREAMED } way;
    Extent extent;
    const uint8_t *values;        /* DECODED */
    uint8_t header[BLOSC_HEADER]; /* BLOCKS */
    int64_t held_block;           /* BLOCKS: the one in the BLOCK buffer */
    Stream input;                 /* STREAMED */
    size_t streamed, zstd_hint;   /* STREAMED: the bytes decoded, and zstd's last answer */
} Chunk;

/* The codecs of our dependencies. Python fills in their addresses. */
typedef struct {
    void *(*zstd_create)(void);
    size_t (*zstd_free)(void *);
    size_t (*zstd)(void *, void *, size_t, const void *, size_t);
    size_t (*zstd_reset)(void *, int);
    size_t (*zstd_stream)(void *, Stream *, Stream *);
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

static inline int64_t greatest(int64_t a, int64_t b) { return a > b ? a : b; }

static inline int64_t nanoseconds(struct timespec time) {
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

#ifdef Py_PYTHON_H
/* files.c */
PyObject *stamp_files(PyObject *module, PyObject *arguments);
PyObject *read_files(PyObject *module, PyObject *arguments);
#endif

/* locate.c */
uint8_t *room_in(Buffer *buffer, size_t size);
bool read_at(const Scratch *scratch, void *out, size_t length, int64_t start);
bool open_file(Scratch *scratch, const char *path);
bool open_unchanged(Scratch *scratch, const Array *array);
bool open_numbered(Scratch *scratch, const Array *array, int64_t number, int64_t suffix);
bool locate(Scratch *scratch, const Array *array, const int64_t *position, int64_t number,
            Extent *extent);
void close_file(Scratch *scratch);

/* decode.c */
bool blosc_fits(const uint8_t *header, size_t length, size_t size);
const uint8_t *decode_chunk(Scratch *scratch, const Array *array, Extent extent, uint8_t *target);
void swap_bytes(uint8_t *bytes, size_t size, size_t width);

/* parts.c */
void plan_chunk(Scratch *scratch, const Array *array, Extent extent, bool ascends, Chunk *chunk);
bool read_part(Scratch *scratch, const Array *array, Chunk *chunk, size_t start, size_t size,
               uint8_t *out);
bool finish_chunk(Scratch *scratch, const Array *array, Chunk *chunk);

/* bands.c */
bool fill_band(Scratch *scratch, const Array *array, Runs runs);

/* place.c */
void place_rows(const Array *array, const int64_t *position, const uint8_t *rows, int64_t count,
                uint8_t *out);
void copy_out(uint8_t *out, const uint8_t *in, size_t size);
void finish_copies(void);
void take_rows(const uint8_t *arena, const int64_t *rows, size_t count, size_t row_bytes,
               uint8_t *out, bool past_cache);

#endif
