/* Many small files in one release of the GIL: their contents, or what shows that they changed.
 *
 * `names` holds paths that each end in a zero. A relative one starts from `root`.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "core.h"

static bool join_path(char *path, const char *root, const char *name) {
    return snprintf(path, LONGEST_PATH, "%s%s", *name == '/' ? "" : root, name) < LONGEST_PATH;
}

static Py_ssize_t count_names(const char *names, Py_ssize_t length) {
    Py_ssize_t count = 0;
    for (Py_ssize_t at = 0; at < length; at++) count += !names[at];
    return count;
}

/* Four int64s for each file: its size, mtime, inode and ctime, or zeros if it is not found. */
PyObject *stamp_files(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *root, *name;
    Py_ssize_t length;
    if (!PyArg_ParseTuple(arguments, "yy#", &root, &name, &length)) return NULL;
    Py_ssize_t count = count_names(name, length);
    PyObject *result = PyBytes_FromStringAndSize(NULL, count * (Py_ssize_t)sizeof(int64_t[4]));
    if (!result) return NULL;
    char *out = PyBytes_AsString(result), path[LONGEST_PATH];
    Py_BEGIN_ALLOW_THREADS
    for (; count--; name += strlen(name) + 1, out += sizeof(int64_t[4])) {
        struct stat status;
        if (!join_path(path, root, name) || stat(path, &status)) status = (struct stat){0};
        int64_t stamp[] = {status.st_size, nanoseconds(status.st_mtim), (int64_t)status.st_ino,
                           nanoseconds(status.st_ctim)};
        memcpy(out, stamp, sizeof stamp);
    }
    Py_END_ALLOW_THREADS
    return result;
}

static Buffer read_file(Scratch *scratch, const char *path, int64_t most) {
    if (!open_file(scratch, path) || scratch->status.st_size > most) return (Buffer){0};
    size_t size = (size_t)scratch->status.st_size;
    uint8_t *bytes = malloc(size + 1);
    if (bytes && !read_at(scratch, bytes, size, 0)) free(bytes), bytes = NULL;
    return (Buffer){bytes, size};
}

/* A list with each file's bytes, or None where it cannot be read or is longer than `most`. */
PyObject *read_files(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *root, *name;
    Py_ssize_t length;
    long long most;
    if (!PyArg_ParseTuple(arguments, "yy#L", &root, &name, &length, &most)) return NULL;
    Py_ssize_t count = count_names(name, length);
    Buffer *files = calloc((size_t)count + 1, sizeof *files);
    if (!files) return PyErr_NoMemory();
    Py_BEGIN_ALLOW_THREADS
    Scratch scratch = {.file = -1};
    char path[LONGEST_PATH];
    for (Py_ssize_t at = 0; at < count; at++, name += strlen(name) + 1)
        if (join_path(path, root, name)) files[at] = read_file(&scratch, path, most);
    close_file(&scratch);
    Py_END_ALLOW_THREADS
    PyObject *list = PyList_New(count);
    for (Py_ssize_t at = 0; at < count; free(files[at++].bytes)) {
        PyObject *item = list ? Py_BuildValue("y#", files[at].bytes, files[at].size) : NULL;
        if (item) PyList_SetItem(list, at, item);
        else Py_CLEAR(list);
    }
    free(files);
    return list;
}
