/* The core as a Python module. Every number that becomes an address is checked here. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "core.h"

enum {
    MOST_KEPT_BYTES = 64 << 20, /* in a thread's buffer, between jobs */
    MOST_CHUNK_BYTES = 1 << 30, /* some codecs count in ints */
    MOST_SOUND_SHARDS = 1 << 16,
    PAST_CACHE_BYTES = 1 << 20, /* a take of this size would not stay in a core's cache anyway */
    NOT_NATIVE = 1,             /* handles up to this one are no addresses */
};

static PyObject *refuse(const char *cause) {
    PyErr_SetString(PyExc_ValueError, cause);
    return NULL;
}

static PyObject *link_codec(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_ssize_t slot;
    unsigned long long address;
    if (!PyArg_ParseTuple(arguments, "nK", &slot, &address)) return NULL;
    uintptr_t function = (uintptr_t)address;
    if ((size_t)slot >= sizeof codecs / sizeof function) return refuse("no such codec");
    __atomic_store_n((uintptr_t *)&codecs + slot, function, __ATOMIC_RELEASE);
    Py_RETURN_NONE;
}

static void free_array(PyObject *capsule) {
    Array *array = PyCapsule_GetPointer(capsule, "Array");
    free(array->path), free(array->suffixes), free(array->table), free(array->sound_shards);
    free(array);
}

static void *copy_of(const void *bytes, size_t size) {
    void *copy = malloc(size + 1);
    return copy ? memcpy(copy, bytes, size) : NULL;
}

/* `axes` has the shape, the chunk's shape and the shard's grid. Gives the count of suffixes. */
static int64_t set_geometry(Array *array, const char *axes) {
    size_t width = (size_t)array->rank * sizeof(int64_t);
    memcpy(array->shape, axes, width);
    memcpy(array->chunk, axes + width, width);
    memcpy(array->shard_grid, axes + 2 * width, width);
    double row = (double)array->item_bytes, chunk = row, band = 1, shard = 1, suffixes = 1;
    for (int axis = 0; axis < array->rank; axis++) {
        if (array->shape[axis] < 1 || array->chunk[axis] < 1 || array->shard_grid[axis] < 1)
            return -1;
        array->grid[axis] = (array->shape[axis] - 1) / array->chunk[axis] + 1;
        chunk *= (double)array->chunk[axis], shard *= (double)array->shard_grid[axis];
        if (!axis) continue;
        row *= (double)array->shape[axis], band *= (double)array->grid[axis];
        suffixes *= (double)((array->grid[axis] - 1) / array->shard_grid[axis] + 1);
    }
    if (row < 1 || row > MOST_CHUNK_BYTES ||
        chunk > (array->filter_count ? MOST_CHUNK_BYTES : 0x1p60) ||
        shard > MOST_CHUNK_BYTES / 16 || row * (double)array->shape[0] > 0x1p60)
        return -1;
    array->row_bytes = (size_t)row, array->chunk_bytes = (size_t)chunk;
    array->chunks_per_band = (int64_t)band, array->chunks_per_shard = (int64_t)shard;
    return (int64_t)suffixes;
}

/* `names` is the path and then each suffix, each ending in a zero. */
static bool set_names(Array *array, const char *names, size_t length, int64_t suffixes) {
    array->path = copy_of(names, length);
    array->suffixes = malloc(((size_t)suffixes + 1) * sizeof(char *));
    if (!array->path || !array->suffixes || !length || names[length - 1]) return false;
    size_t prefix = strlen(names), at = prefix + 1;
    for (int64_t number = 0; number < suffixes; number++) {
        if (at >= length || prefix + strlen(names + at) + 21 > LONGEST_PATH) return false;
        array->suffixes[number] = array->path + at;
        at += strlen(names + at) + 1;
    }
    return at == length && prefix < LONGEST_PATH;
}

static bool set_filters(Array *array, const char *filters) {
    for (int at = 0; at < array->filter_count; at++)
        if ((array->filters[at] = (uint8_t)filters[at]) >= FILTER_COUNT) return false;
    return true;
}

static PyObject *describe(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *axes, *filters, *names, *table;
    Py_ssize_t axes_length, filter_count, names_length, table_length, item_bytes, swap;
    long long band_rows, size, modified, changed, start;
    unsigned long long inode;
    int where;
    if (!PyArg_ParseTuple(arguments, "iy#Lnny#y#y#LLKLL", &where, &axes, &axes_length, &band_rows,
                          &item_bytes, &swap, &filters, &filter_count, &names, &names_length,
                          &table, &table_length, &size, &modified, &inode, &changed, &start))
        return NULL;
    if (axes_length < 24 || axes_length > 24 * MOST_AXES || filter_count > MOST_FILTERS ||
        where < IN_ROWS || where > IN_SHARDS_INDEX_LAST || item_bytes < 1 || swap < 0 ||
        start < 0 || band_rows < 1)
        Py_RETURN_NONE;
    Array *array = calloc(1, sizeof *array);
    PyObject *capsule = array ? PyCapsule_New(array, "Array", free_array) : PyErr_NoMemory();
    if (!capsule) return free(array), NULL;
    *array = (Array){.where = (enum Where)where,
                     .rank = (int)axes_length / 24,
                     .band_rows = band_rows,
                     .filter_count = (int)filter_count,
                     .item_bytes = (size_t)item_bytes,
                     .swap = (size_t)swap,
                     .size = size,
                     .modified = modified,
                     .inode = inode,
                     .changed = changed,
                     .start = start};
    int64_t suffixes = set_geometry(array, axes);
    bool is_valid = suffixes > 0 &&
                    set_names(array, names, (size_t)names_length,
                              where < IN_COPIES ? 0 : suffixes) &&
                    set_filters(array, filters);
    if (is_valid && (where == IN_TABLE || where == IN_ZIP))
        is_valid = table_length / 24 == array->grid[0] * array->chunks_per_band &&
                   (array->table = copy_of(table, (size_t)table_length));
    if (is_valid && where > IN_FILES) {
        int64_t shards = ((array->grid[0] - 1) / array->shard_grid[0] + 1) * suffixes;
        array->sound_count = (size_t)least(shards, MOST_SOUND_SHARDS);
        is_valid = (array->sound_shards = calloc(array->sound_count, sizeof(uint64_t)));
    }
    if (is_valid) return Py_BuildValue("NK", capsule, (unsigned long long)(uintptr_t)array);
    Py_DECREF(capsule);
    Py_RETURN_NONE;
}

static void trim_scratch(Scratch *scratch, size_t most) {
    close_file(scratch);
    for (Buffer *buffer = scratch->buffers; buffer < scratch->buffers + BUFFER_COUNT; buffer++)
        if (buffer->size > most) free(buffer->bytes), *buffer = (Buffer){0};
}

static void free_scratch(PyObject *capsule) {
    Scratch *scratch = PyCapsule_GetPointer(capsule, "Scratch");
    trim_scratch(scratch, 0);
    if (scratch->zstd) codecs.zstd_free(scratch->zstd);
    if (scratch->inflater) codecs.inflater_free(scratch->inflater);
    free(scratch);
}

static PyObject *new_scratch(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    Scratch *scratch = calloc(1, sizeof *scratch);
    if (!scratch) return PyErr_NoMemory();
    scratch->file = -1;
    PyObject *capsule = PyCapsule_New(scratch, "Scratch", free_scratch);
    return capsule ? capsule : (free(scratch), NULL);
}

/* A take is (arena, rows, out), and a load (handles, runs, out). All three buffers are
 * C-contiguous, and the integers are int64. */
typedef struct {
    Py_buffer from, numbers, out;
    Py_ssize_t row_bytes, run_count;
    bool is_load;
} Part;

static bool parse_part(PyObject *tuple, bool is_load, Part *part) {
    PyObject *from, *numbers, *out;
    if (!PyArg_ParseTuple(tuple, "OOO", &from, &numbers, &out) ||
        PyObject_GetBuffer(from, &part->from, PyBUF_ND) ||
        PyObject_GetBuffer(numbers, &part->numbers, PyBUF_ND) ||
        PyObject_GetBuffer(out, &part->out, PyBUF_ND | PyBUF_WRITABLE))
        return false;
    Py_ssize_t rows = !is_load ? part->numbers.len / 8 : part->out.ndim ? part->out.shape[0] : 0;
    part->is_load = is_load, part->row_bytes = rows ? part->out.len / rows : 0;
    part->run_count = part->is_load ? part->numbers.len / (Py_ssize_t)sizeof(Run) : 0;
    if (part->row_bytes > 0 && part->numbers.itemsize == 8 &&
        (part->is_load ? part->from.itemsize == 8 && part->numbers.ndim == 2 &&
                             part->numbers.shape[1] == sizeof(Run) / 8
                       : part->out.len == part->numbers.len / 8 * part->row_bytes))
        return true;
    return refuse("a part's arrays do not fit each other");
}

static bool run_take(const Part *part) {
    const int64_t *rows = part->numbers.buf, held = part->from.len / part->row_bytes;
    size_t count = (size_t)part->numbers.len / 8;
    for (size_t at = 0; at < count; at++)
        if (rows[at] >= held) return false;
    take_rows(part->from.buf, rows, count, (size_t)part->row_bytes, part->out.buf,
              part->out.len >= PAST_CACHE_BYTES);
    return true;
}

/* Sets a flag in `declined` for each run that it leaves to Python. */
static bool run_load(Scratch *scratch, const Part *part, const volatile char *stop,
                     char *declined) {
    const uint64_t *handles = part->from.buf;
    const Run *first = part->numbers.buf, *last = first + part->run_count;
    for (const Run *run = first; run < last; run++)
        if (run->source < 0 || run->source >= part->from.len / 8 || run->band < 0 ||
            run->first < 0 || run->first > INT64_MAX / 4 || run->count < 1 || run->to < 0 ||
            run->count > part->out.len / part->row_bytes - run->to)
            return false;
    for (Runs runs = {first, first, part->out.buf}; runs.end < last && !*stop;) {
        const Run *run = runs.begin = runs.end;
        uint64_t handle = __atomic_load_n(&handles[run->source], __ATOMIC_ACQUIRE);
        const Array *array = handle > NOT_NATIVE ? (const Array *)(uintptr_t)handle : NULL;
        while (runs.end < last && runs.end->source == run->source &&
               (runs.end->band == run->band || (array && array->where == IN_ROWS)))
            runs.end++;
        if (!array || array->row_bytes != (size_t)part->row_bytes ||
            !fill_band(scratch, array, runs))
            memset(declined + (run - first), 1, (size_t)(runs.end - run));
    }
    return true;
}

static PyObject *run(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *capsule, *stop, *tuples, *result = NULL;
    Py_ssize_t takes; /* they come first */
    if (!PyArg_ParseTuple(arguments, "OYO!n", &capsule, &stop, &PyList_Type, &tuples, &takes))
        return NULL;
    Scratch *scratch = PyCapsule_GetPointer(capsule, "Scratch");
    if (!scratch) return NULL;
    const char *stopped = PyByteArray_AsString(stop);
    Py_ssize_t count = PyList_Size(tuples), runs = 0;
    Part *parts = calloc((size_t)count + 1, sizeof *parts);
    bool is_sound = parts || PyErr_NoMemory();
    for (Py_ssize_t at = 0; is_sound && at < count; at++)
        if ((is_sound = parse_part(PyList_GetItem(tuples, at), at >= takes, &parts[at])))
            runs += parts[at].run_count;
    char *declined = is_sound ? calloc((size_t)runs + 1, 1) : NULL, *next = declined;
    if (declined) {
        Py_BEGIN_ALLOW_THREADS
        for (const Part *part = parts; is_sound && part < parts + count; part++) {
            is_sound = part->is_load ? run_load(scratch, part, stopped, next) : run_take(part);
            next += part->run_count;
        }
        finish_copies();
        trim_scratch(scratch, MOST_KEPT_BYTES);
        Py_END_ALLOW_THREADS
        if (!is_sound) refuse("a row lies outside its array");
        else
            result =
                PyBytes_FromStringAndSize(declined, memchr(declined, 1, (size_t)runs) ? runs : 0);
    } else if (is_sound) {
        PyErr_NoMemory();
    }
    for (Part *part = parts; parts && part < parts + count; part++)
        PyBuffer_Release(&part->from), PyBuffer_Release(&part->numbers),
            PyBuffer_Release(&part->out);
    free(declined), free(parts);
    return result;
}

/* Undoes the filters of a chunk that is in memory, into exactly all of `out`. */
static PyObject *decode(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *capsule;
    const char *filters;
    Py_ssize_t filter_count, item_bytes;
    unsigned long long skipped;
    Py_buffer data, out;
    if (!PyArg_ParseTuple(arguments, "Oy#nKy*w*", &capsule, &filters, &filter_count, &item_bytes,
                          &skipped, &data, &out))
        return NULL;
    Scratch *scratch = PyCapsule_GetPointer(capsule, "Scratch");
    Array array = {.filter_count = (int)filter_count,
                   .item_bytes = (size_t)item_bytes,
                   .chunk_bytes = (size_t)out.len};
    bool is_done = scratch && filter_count <= MOST_FILTERS && set_filters(&array, filters) &&
                   item_bytes > 0 && data.len > 0 && out.len > 0 && out.len <= MOST_CHUNK_BYTES;
    if (is_done) {
        Py_BEGIN_ALLOW_THREADS
        is_done = decode_chunk(scratch, &array, (Extent){0, data.len, skipped, data.buf}, out.buf);
        trim_scratch(scratch, MOST_KEPT_BYTES);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&data), PyBuffer_Release(&out);
    return scratch ? PyBool_FromLong(is_done) : NULL;
}

/* How a band's first chunk would be read in parts: its way, and the size of Blosc's blocks. */
static PyObject *peek(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *capsule, *described;
    long long band;
    if (!PyArg_ParseTuple(arguments, "OOL", &capsule, &described, &band)) return NULL;
    Scratch *scratch = PyCapsule_GetPointer(capsule, "Scratch");
    const Array *array = scratch ? PyCapsule_GetPointer(described, "Array") : NULL;
    if (!array) return NULL;
    if (band < 0 || band > (array->shape[0] - 1) / array->band_rows) return refuse("no such band");
    int64_t position[MOST_AXES] = {band * array->band_rows / array->chunk[0]};
    Extent extent;
    Chunk chunk = {.way = RANGES};
    bool is_found = array->where == IN_ROWS ||
                    locate(scratch, array, position, position[0] * array->chunks_per_band, &extent);
    if (is_found && array->where != IN_ROWS) plan_chunk(scratch, array, extent, true, &chunk);
    close_file(scratch);
    if (!is_found) Py_RETURN_NONE;
    return Py_BuildValue("iK", (int)chunk.way,
                         (unsigned long long)little_endian(chunk.header + 8, 4));
}

static PyMethodDef functions[] = {
    {"link_codec", link_codec, METH_VARARGS, NULL},
    {"describe", describe, METH_VARARGS, NULL},
    {"new_scratch", new_scratch, METH_NOARGS, NULL},
    {"decode", decode, METH_VARARGS, NULL},
    {"peek", peek, METH_VARARGS, NULL},
    {"read_files", read_files, METH_VARARGS, NULL},
    {"stamp_files", stamp_files, METH_VARARGS, NULL},
    {"run", run, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_core", .m_methods = functions};

/* It needs no GIL: a Scratch belongs to one thread, and what threads share is set atomically. */
PyMODINIT_FUNC PyInit__core(void) {
    PyObject *module = PyModule_Create(&definition);
#ifdef Py_GIL_DISABLED
    if (module) PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    return module;
}
