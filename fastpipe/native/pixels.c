/* Geometry and colour for 8-bit frames, in one call without the GIL.
 *
 * cameras/backends/native_backend.py is the only caller. Where this is not built, torch_backend.py
 * beside it gives the same pixels.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

enum { FRACTION_BITS = 32 }; /* coordinates are in 32.32 fixed point */
enum { LANES = 8 };
static const double ONE = 0x1p32;
static const float PART = 0x1p-32f;
static float LEVELS[256]; /* looking a level up is quicker than converting it */

typedef struct {
    const uint8_t *bytes;
    int64_t height, width, channels;
    Py_ssize_t row, pixel, channel; /* strides */
    bool blends;                    /* interpolate bilinearly */
    bool repeats_edge;              /* outside the frame; otherwise that is black */
} Frame;

static inline bool is_inside(const Frame *frame, int64_t x, int64_t y, int64_t margin) {
    return (uint64_t)x < (uint64_t)(frame->width - margin) &&
           (uint64_t)y < (uint64_t)(frame->height - margin);
}

/* The value of a pixel, which may lie outside the frame. */
static float level(const Frame *frame, int64_t x, int64_t y, int channel) {
    if (!frame->repeats_edge && !is_inside(frame, x, y, 0)) return 0;
    x = x < 0 ? 0 : x < frame->width ? x : frame->width - 1;
    y = y < 0 ? 0 : y < frame->height ? y : frame->height - 1;
    return LEVELS[frame->bytes[y * frame->row + x * frame->pixel + channel * frame->channel]];
}

/* One row of a result, whose planes are `plane` apart. Inlined, to make `channels` a constant. */
static inline __attribute__((always_inline)) void
blend_row(const Frame frame, int channels, int64_t x, int64_t y, int64_t step_x, int64_t step_y,
          int64_t count, float *restrict out, int64_t plane) {
    for (int64_t at = 0; at < count; at++, x += step_x, y += step_y) {
        int64_t left = x >> FRACTION_BITS, top = y >> FRACTION_BITS;
        float right = (float)(uint32_t)x * PART, down = (float)(uint32_t)y * PART;
        float both = right * down, weights[] = {1 - right - down + both, right - both, down - both};
        if (is_inside(&frame, left, top, 1)) {
            const uint8_t *from = frame.bytes + top * frame.row + left * frame.pixel;
            for (int channel = 0; channel < channels; channel++, from += frame.channel)
                out[channel * plane + at] =
                    weights[0] * LEVELS[*from] + weights[1] * LEVELS[from[frame.pixel]] +
                    weights[2] * LEVELS[from[frame.row]] +
                    both * LEVELS[from[frame.row + frame.pixel]];
        } else if (frame.repeats_edge || is_inside(&frame, left + 1, top + 1, -1)) {
            for (int channel = 0; channel < channels; channel++)
                out[channel * plane + at] = weights[0] * level(&frame, left, top, channel) +
                                            weights[1] * level(&frame, left + 1, top, channel) +
                                            weights[2] * level(&frame, left, top + 1, channel) +
                                            both * level(&frame, left + 1, top + 1, channel);
        } else {
            for (int channel = 0; channel < channels; channel++) out[channel * plane + at] = 0;
        }
    }
}

/* The same without interpolation: for crops, flips and quarter turns. */
static inline __attribute__((always_inline)) void
copy_row(const Frame frame, int channels, int64_t x, int64_t y, int64_t step_x, int64_t step_y,
         int64_t count, float *restrict out, int64_t plane) {
    x >>= FRACTION_BITS, y >>= FRACTION_BITS, step_x >>= FRACTION_BITS, step_y >>= FRACTION_BITS;
    int64_t first = 0, end = count; /* of the part that is not padding */
    while (first < end && !is_inside(&frame, x + first * step_x, y + first * step_y, 0)) first++;
    while (first < end && !is_inside(&frame, x + (end - 1) * step_x, y + (end - 1) * step_y, 0))
        end--;
    for (int channel = 0; end - first < count && channel < channels; channel++)
        memset(out + channel * plane, 0, (size_t)count * sizeof *out);
    int64_t start = y * frame.row + x * frame.pixel;
    int64_t step = step_y * frame.row + step_x * frame.pixel;
    for (int64_t at = first; at < end; at++)
        for (int channel = 0; channel < channels; channel++)
            out[channel * plane + at] =
                LEVELS[frame.bytes[start + at * step + channel * frame.channel]];
}

/* `map` is one of `Geometry.matrix`, in which pixels' centres are at halves. */
static void sample(const Frame *frame, const double *map, int64_t height, int64_t width,
                   float *planes) {
    int64_t step_x = llrint(map[0] * ONE), step_y = llrint(map[3] * ONE), plane = height * width;
    for (int64_t row = 0; row < height; row++, planes += width) {
        double down = (double)row + 0.5;
        int64_t x = llrint((map[0] / 2 + map[1] * down + map[2] - 0.5) * ONE);
        int64_t y = llrint((map[3] / 2 + map[4] * down + map[5] - 0.5) * ONE);
        if (frame->blends && frame->channels == 3)
            blend_row(*frame, 3, x, y, step_x, step_y, width, planes, plane);
        else if (frame->blends)
            blend_row(*frame, 1, x, y, step_x, step_y, width, planes, plane);
        else if (frame->channels == 3)
            copy_row(*frame, 3, x, y, step_x, step_y, width, planes, plane);
        else
            copy_row(*frame, 1, x, y, step_x, step_y, width, planes, plane);
    }
}

static double sum(const float *values, int64_t count) {
    double lanes[LANES] = {0}, total = 0; /* separate sums, which the compiler may vectorise */
    int64_t at = 0;
    for (; at + LANES <= count; at += LANES)
        for (int lane = 0; lane < LANES; lane++) lanes[lane] += values[at + lane];
    for (; at < count; at++) total += values[at];
    for (int lane = 0; lane < LANES; lane++) total += lanes[lane];
    return total;
}

/* One plane of a result: see `Normalised`. A grey frame has the same plane three times. */
static void mix(const float *planes, int64_t stored, int64_t count, const float *weights,
                float offset, float least, float most, float *restrict out) {
    bool is_grey = stored == 1;
    const float *second = planes + !is_grey * count, *third = second + !is_grey * count;
    float red = weights[0], green = is_grey ? 0 : weights[1], blue = is_grey ? 0 : weights[2];
    for (int64_t at = 0; at < count; at++) {
        float value = red * planes[at] + green * second[at] + blue * third[at] + offset;
        value = value > least ? value : least;
        out[at] = value < most ? value : most;
    }
}

enum { PIXELS, MAPS, COLOURS, PIVOTS, BOUNDS, OUT, BUFFERS };

/* Whether the buffers' shapes agree, so that no access can fall outside them. */
static bool fit(const Py_buffer *given) {
    const Py_buffer *pixels = &given[PIXELS], *out = &given[OUT];
    if (pixels->ndim != 4 || pixels->itemsize != 1 || out->ndim != 5 || out->itemsize != 4)
        return false;
    Py_ssize_t frames = pixels->shape[0], stored = pixels->shape[3], channels = out->shape[2];
    return pixels->len && out->len && (stored == 1 || stored == 3) &&
           out->shape[0] * out->shape[1] == frames && given[MAPS].len == frames * 6 * 8 &&
           given[COLOURS].len == frames * channels * stored * 4 &&
           (!given[PIVOTS].len || given[PIVOTS].len == given[COLOURS].len) &&
           given[BOUNDS].len == 3 * channels * 4 &&
           (out->shape[4] == 1 || out->strides[4] == 4) &&
           (out->shape[3] == 1 || out->strides[3] == 4 * out->shape[4]);
}

static void transform_all(const Py_buffer *given, bool blends, bool repeats_edge, float *planes) {
    const Py_buffer *pixels = &given[PIXELS], *out = &given[OUT];
    const float *colours = given[COLOURS].buf, *pivots = given[PIVOTS].buf;
    const float *bounds = given[BOUNDS].buf;
    int64_t stored = pixels->shape[3], channels = out->shape[2];
    int64_t count = out->shape[3] * out->shape[4];
    for (int64_t number = 0; number < pixels->shape[0]; number++) {
        Frame frame = {(const uint8_t *)pixels->buf + number * pixels->strides[0],
                       pixels->shape[1], pixels->shape[2], stored,
                       pixels->strides[1], pixels->strides[2], pixels->strides[3],
                       blends, repeats_edge};
        sample(&frame, (const double *)given[MAPS].buf + 6 * number, out->shape[3], out->shape[4],
               planes);
        double sums[3] = {0};
        for (int64_t at = 0; given[PIVOTS].len && at < stored; at++)
            sums[at] = sum(planes + at * count, count);
        char *result = (char *)out->buf + number / out->shape[1] * out->strides[0] +
                       number % out->shape[1] * out->strides[1];
        for (int64_t channel = 0; channel < channels; channel++, result += out->strides[2]) {
            int64_t first = (number * channels + channel) * stored;
            double offset = bounds[channel];
            for (int64_t at = 0; given[PIVOTS].len && at < stored; at++)
                offset += pivots[first + at] * sums[at];
            mix(planes, stored, count, colours + first, (float)offset, bounds[channels + channel],
                bounds[2 * channels + channel], (float *)result);
        }
    }
}

/* Takes uint8 (N, H, W, 1 or 3) with any strides; contiguous float64 maps, and float32 colours,
 * pivots (or none) and (3, C) black, least and most; and float32 (B, T, C, H, W) to fill. */
static PyObject *transform(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *objects[BUFFERS], *result = NULL;
    int blends, repeats_edge, taken = 0;
    if (!PyArg_ParseTuple(arguments, "OOOOOOpp", &objects[PIXELS], &objects[MAPS],
                          &objects[COLOURS], &objects[PIVOTS], &objects[BOUNDS], &objects[OUT],
                          &blends, &repeats_edge))
        return NULL;
    Py_buffer given[BUFFERS];
    for (; taken < BUFFERS; taken++) {
        int flags = taken == OUT ? PyBUF_STRIDED : taken == PIXELS ? PyBUF_STRIDES : PyBUF_ND;
        if (PyObject_GetBuffer(objects[taken], &given[taken], flags)) break;
    }
    if (taken == BUFFERS && !fit(given)) {
        PyErr_SetString(PyExc_ValueError, "the arrays do not fit each other");
    } else if (taken == BUFFERS) {
        float *planes = malloc((size_t)(given[OUT].shape[3] * given[OUT].shape[4]) * 3 * 4);
        Py_BEGIN_ALLOW_THREADS
        if (planes) transform_all(given, blends, repeats_edge, planes);
        Py_END_ALLOW_THREADS
        result = planes ? Py_NewRef(Py_None) : PyErr_NoMemory();
        free(planes);
    }
    while (taken--) PyBuffer_Release(&given[taken]);
    return result;
}

static PyMethodDef methods[] = {
    {"transform", transform, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_pixels", .m_methods = methods};

PyMODINIT_FUNC PyInit__pixels(void) {
    for (int value = 0; value < 256; value++) LEVELS[value] = (float)value;
    return PyModule_Create(&definition);
}
