/* Resizing, geometry and colour for 8-bit frames, without the GIL.
 *
 * Only cameras/backends/ calls this. Where it is not built, torch gives the same pixels, to within
 * a level after resizing. The loops are written for the compiler to vectorise.
 */
#ifndef FASTPIPE_PIXELS_H
#define FASTPIPE_PIXELS_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
/* Such a function is also compiled for AVX2, with all that it inlines. The processor decides. */
#if defined(__x86_64__) && defined(__GLIBC__) && __has_attribute(target_clones)
#define WIDE __attribute__((target_clones("avx2", "default")))
#else
#define WIDE
#endif

INLINE int64_t clamp(int64_t value, int64_t least, int64_t most) {
    return value < least ? least : value < most ? value : most;
}

INLINE float within(float value, float most) {
    value = value > 0 ? value : 0;
    return value < most ? value : most;
}

PyObject *transform(PyObject *module, PyObject *arguments);
PyObject *resize(PyObject *module, PyObject *arguments);
bool take_buffers(PyObject *arguments, const int *flags, int count, Py_buffer *given);
PyObject *release_buffers(Py_buffer *given, int count, bool fits, bool has_memory);

#endif
