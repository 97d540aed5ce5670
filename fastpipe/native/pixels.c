/* Resizing, geometry and colour for 8-bit frames, without the GIL.
 *
 * Only cameras/backends/ calls this. Where it is not built, torch gives the same pixels, to within
 * a level after resizing. The loops are written for the compiler to vectorise.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
/* Such a function is compiled twice, with all that it calls, and the processor picks one. */
#if defined(__x86_64__) && defined(__GLIBC__) && __has_attribute(target_clones)
#define WIDE __attribute__((target_clones("avx2", "default")))
#else
#define WIDE
#endif

enum { FRACTION_BITS = 32 }; /* coordinates are in 32.32 fixed point */
enum { LANES = 8 };
enum { BAND_PIXELS = 1024 }; /* of a result at a time, to stay in the fastest cache */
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

INLINE bool is_inside(const Frame *frame, int64_t x, int64_t y, int64_t margin) {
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
INLINE void blend_row(const Frame frame, int channels, int64_t x, int64_t y, int64_t step_x,
                      int64_t step_y, int64_t count, float *restrict out, int64_t plane) {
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

/* `count` adjacent RGB pixels. They go forwards from `out`, or backwards if `way` is -1. */
INLINE void split_rgb(const uint8_t *restrict from, int64_t count, int way, float *restrict out,
                      int64_t plane) {
    float *restrict green = out + plane, *restrict blue = green + plane;
    for (int64_t at = 0; at < count; at++) {
        out[way * at] = from[3 * at];
        green[way * at] = from[3 * at + 1];
        blue[way * at] = from[3 * at + 2];
    }
}

/* As `blend_row`, without interpolation: for crops, flips and quarter turns. */
INLINE void copy_row(const Frame frame, int channels, int64_t x, int64_t y, int64_t step_x,
                     int64_t step_y, int64_t count, float *restrict out, int64_t plane) {
    x >>= FRACTION_BITS, y >>= FRACTION_BITS, step_x >>= FRACTION_BITS, step_y >>= FRACTION_BITS;
    int64_t first = 0, end = count; /* of the part that is not padding */
    while (first < end && !is_inside(&frame, x + first * step_x, y + first * step_y, 0)) first++;
    while (first < end && !is_inside(&frame, x + (end - 1) * step_x, y + (end - 1) * step_y, 0))
        end--;
    for (int channel = 0; end - first < count && channel < channels; channel++)
        memset(out + channel * plane, 0, (size_t)count * sizeof *out);
    int64_t start = y * frame.row + x * frame.pixel;
    int64_t step = step_y * frame.row + step_x * frame.pixel;
    bool is_rgb = channels == 3 && frame.channel == 1 && first < end;
    if (is_rgb && step == 3)
        split_rgb(frame.bytes + (start + 3 * first), end - first, 1, out + first, plane);
    else if (is_rgb && step == -3)
        split_rgb(frame.bytes + (start - 3 * (end - 1)), end - first, -1, out + end - 1, plane);
    else
        for (int64_t at = first; at < end; at++)
            for (int channel = 0; channel < channels; channel++)
                out[channel * plane + at] =
                    LEVELS[frame.bytes[start + at * step + channel * frame.channel]];
}

/* Some rows of a result. `map` is one of `Geometry.matrix`: pixels' centres are at halves. */
INLINE void sample(const Frame *frame, const double *map, int64_t top, int64_t rows, int64_t width,
                   float *planes) {
    int64_t step_x = llrint(map[0] * ONE), step_y = llrint(map[3] * ONE), plane = rows * width;
    int channels = (int)frame->channels;
    for (int64_t row = top; row < top + rows; row++, planes += width) {
        double down = (double)row + 0.5;
        int64_t x = llrint((map[0] / 2 + map[1] * down + map[2] - 0.5) * ONE);
        int64_t y = llrint((map[3] / 2 + map[4] * down + map[5] - 0.5) * ONE);
        if (frame->blends && channels == 3)
            blend_row(*frame, 3, x, y, step_x, step_y, width, planes, plane);
        else if (frame->blends)
            blend_row(*frame, channels, x, y, step_x, step_y, width, planes, plane);
        else if (channels == 3)
            copy_row(*frame, 3, x, y, step_x, step_y, width, planes, plane);
        else if (channels == 1)
            copy_row(*frame, 1, x, y, step_x, step_y, width, planes, plane);
        else
            copy_row(*frame, channels, x, y, step_x, step_y, width, planes, plane);
    }
}

INLINE double sum(const float *values, int64_t count) {
    double lanes[LANES] = {0}, total = 0; /* separate sums, which the compiler may vectorise */
    int64_t at = 0;
    for (; at + LANES <= count; at += LANES)
        for (int lane = 0; lane < LANES; lane++) lanes[lane] += values[at + lane];
    for (; at < count; at++) total += values[at];
    for (int lane = 0; lane < LANES; lane++) total += lanes[lane];
    return total;
}

/* One plane of a result: see `Mixing`. A grey frame has the same plane three times. */
INLINE void mix(const float *planes, int64_t stored, int64_t count, const float *weights,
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

INLINE void scale(const float *plane, int64_t count, float gain, float black, float *restrict out) {
    for (int64_t at = 0; at < count; at++) out[at] = gain * plane[at] + black;
}

enum { PIXELS, MAPS, COLOURS, PIVOTS, SCALE, OUT, BUFFERS };

/* Whether the buffers' shapes agree, so that no access can fall outside them. */
static bool fit(const Py_buffer *given) {
    const Py_buffer *pixels = &given[PIXELS], *out = &given[OUT];
    if (pixels->ndim != 4 || pixels->itemsize != 1 || out->ndim != 5 || out->itemsize != 4)
        return false;
    Py_ssize_t frames = pixels->shape[0], stored = pixels->shape[3], channels = out->shape[2];
    bool mixes = (stored == 1 || stored == 3) && given[COLOURS].len == frames * channels * stored * 4;
    return pixels->len && out->len && (given[COLOURS].len ? mixes : stored == channels) &&
           out->shape[0] * out->shape[1] == frames && given[MAPS].len == frames * 6 * 8 &&
           (!given[PIVOTS].len || given[PIVOTS].len == given[COLOURS].len) &&
           given[SCALE].len == 3 * channels * 4 && (out->shape[4] == 1 || out->strides[4] == 4) &&
           (out->shape[3] == 1 || out->strides[3] == 4 * out->shape[4]);
}

/* Colours `count` sampled pixels of frame `number` into its result. */
INLINE void colour(const Py_buffer *given, int64_t number, const float *planes, int64_t count,
                   char *result) {
    int64_t stored = given[PIXELS].shape[3], channels = given[OUT].shape[2];
    const float *colours = given[COLOURS].buf, *pivots = given[PIVOTS].buf;
    const float *black = given[SCALE].buf, *white = black + channels, *gain = white + channels;
    double sums[3] = {0};
    for (int64_t at = 0; given[PIVOTS].len && at < stored; at++)
        sums[at] = sum(planes + at * count, count);
    for (int64_t channel = 0; channel < channels; channel++, result += given[OUT].strides[2]) {
        int64_t first = (number * channels + channel) * stored;
        double offset = black[channel];
        for (int64_t at = 0; given[PIVOTS].len && at < stored; at++)
            offset += pivots[first + at] * sums[at];
        if (given[COLOURS].len)
            mix(planes, stored, count, colours + first, (float)offset, black[channel],
                white[channel], (float *)result);
        else
            scale(planes + channel * count, count, gain[channel], black[channel], (float *)result);
    }
}

WIDE static bool transform_all(const Py_buffer *given, bool blends, bool repeats_edge) {
    const Py_buffer *pixels = &given[PIXELS], *out = &given[OUT];
    int64_t stored = pixels->shape[3], height = out->shape[3], width = out->shape[4];
    int64_t band = given[PIVOTS].len ? height : 1 + BAND_PIXELS / width; /* contrast needs all */
    float *planes = malloc((size_t)(band * width * stored) * sizeof *planes);
    if (!planes) return false;
    for (int64_t number = 0; number < pixels->shape[0]; number++) {
        Frame frame = {(const uint8_t *)pixels->buf + number * pixels->strides[0],
                       pixels->shape[1], pixels->shape[2], stored,
                       pixels->strides[1], pixels->strides[2], pixels->strides[3],
                       blends, repeats_edge};
        char *result = (char *)out->buf + number / out->shape[1] * out->strides[0] +
                       number % out->shape[1] * out->strides[1];
        for (int64_t top = 0; top < height; top += band) {
            int64_t rows = band < height - top ? band : height - top;
            sample(&frame, (const double *)given[MAPS].buf + 6 * number, top, rows, width, planes);
            colour(given, number, planes, rows * width, result + top * width * 4);
        }
    }
    free(planes);
    return true;
}

/* One axis of one of `Regions`, as a weighted sum of `taps` pixels for each pixel of the result. */
typedef struct {
    int64_t first, end; /* of the result; the rest is black */
    int64_t taps;
    int64_t *starts; /* from the region's corner, for `first` onwards */
    float *weights;
} Filter;

enum { CORNER = 0, EXTENT = 2, SCALED = 4, OFFSET = 6, REGION = 8 };

/* A triangle as wide as two pixels of the original or of the result, whichever are larger. */
INLINE Filter make_filter(const int64_t *axis, int64_t length) {
    int64_t extent = axis[EXTENT], end = axis[OFFSET] + axis[SCALED];
    double step = (double)extent / (double)axis[SCALED], reach = step > 1 ? step : 1;
    int64_t taps = (int64_t)ceil(2 * reach);
    Filter filter = {axis[OFFSET] > 0 ? axis[OFFSET] : 0, end < length ? end : length,
                     taps < extent ? taps : extent, NULL, NULL};
    filter.starts = malloc((size_t)length * (sizeof(int64_t) + (size_t)filter.taps * sizeof(float)));
    if (!filter.starts) return filter;
    float *weights = filter.weights = (float *)(filter.starts + length), slope = (float)(1 / reach);
    for (int64_t at = filter.first; at < filter.end; at++, weights += filter.taps) {
        double centre = ((double)(at - axis[OFFSET]) + 0.5) * step;
        int64_t start = (int64_t)(centre - reach + 0.5), last = extent - filter.taps;
        filter.starts[at - filter.first] = start = start < 0 ? 0 : start < last ? start : last;
        float total = 0, distance = (float)((double)start + 0.5 - centre);
        for (int64_t tap = 0; tap < filter.taps; tap++, distance++) {
            float weight = 1 - fabsf(distance) * slope;
            total += weights[tap] = weight > 0 ? weight : 0;
        }
        for (int64_t tap = 0; tap < filter.taps; tap++) weights[tap] /= total;
    }
    return filter;
}

/* The weighted sum of `taps` rows, which are `row` apart. */
INLINE void filter_down(const uint8_t *restrict from, int64_t row, int64_t count, int64_t taps,
                        const float *weights, float *restrict out) {
    if (taps % 2 && taps > 2)
        for (int64_t at = 0; at < count; at++)
            out[at] = weights[0] * from[at] + weights[1] * from[row + at] +
                      weights[2] * from[2 * row + at];
    else if (taps > 1)
        for (int64_t at = 0; at < count; at++)
            out[at] = weights[0] * from[at] + weights[1] * from[row + at];
    else
        for (int64_t at = 0; at < count; at++) out[at] = from[at];
    for (int64_t tap = 2 + taps % 2; tap < taps; tap += 2)
        for (int64_t at = 0; at < count; at++)
            out[at] += weights[tap] * from[tap * row + at] +
                       weights[tap + 1] * from[(tap + 1) * row + at];
}

typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));

/* Four channels at a time, so it reads and writes up to three values past the ends of the rows. */
INLINE void filter_across(const float *row, const Filter filter, int64_t taps, int64_t channels,
                          float *out) {
    const float *weights = filter.weights;
    for (int64_t at = 0; at < filter.end - filter.first; at++, weights += taps, out += channels)
        for (int64_t channel = 0; channel < channels; channel += 4) {
            const float *from = row + filter.starts[at] * channels + channel;
            Four total = weights[0] * *(const Four *)from;
            for (int64_t tap = 1; tap < taps; tap++)
                total += weights[tap] * *(const Four *)(from + tap * channels);
            *(Four *)(out + channel) = total;
        }
}

INLINE void round_row(const float *restrict from, int64_t count, uint8_t *restrict out) {
    for (int64_t at = 0; at < count; at++) out[at] = (uint8_t)(int32_t)(from[at] + 0.5f);
}

/* `stored` and `size` are the height, width and channels of the frame and of its result. */
WIDE static bool resize_frame(const uint8_t *frame, const Py_ssize_t *stored, const int64_t *region,
                              const Py_ssize_t *size, uint8_t *out) {
    int64_t channels = stored[2], row = stored[1] * channels, count = region[EXTENT + 1] * channels;
    Filter down = make_filter(region, size[0]), across = make_filter(region + 1, size[1]);
    float *tall = calloc((size_t)(count + size[1] * channels + 8), sizeof *tall);
    bool has_memory = down.starts && across.starts && tall;
    if (down.end - down.first < size[0] || across.end - across.first < size[1])
        memset(out, 0, (size_t)(size[0] * size[1] * channels));
    frame += region[CORNER] * row + region[CORNER + 1] * channels;
    for (int64_t at = 0; has_memory && at < down.end - down.first; at++) {
        float *done = tall + count + 4;
        filter_down(frame + down.starts[at] * row, row, count, down.taps,
                    down.weights + at * down.taps, tall);
        switch (channels == 3 ? across.taps : 0) { /* constants let the loops be unrolled */
        case 0: filter_across(tall, across, across.taps, channels, done); break;
        case 2: filter_across(tall, across, 2, 3, done); break;
        case 3: filter_across(tall, across, 3, 3, done); break;
        case 4: filter_across(tall, across, 4, 3, done); break;
        case 5: filter_across(tall, across, 5, 3, done); break;
        default: filter_across(tall, across, across.taps, 3, done);
        }
        round_row(done, (across.end - across.first) * channels,
                  out + ((down.first + at) * size[1] + across.first) * channels);
    }
    free(down.starts), free(across.starts), free(tall);
    return has_memory;
}

/* Whether each region lies in its frame, and at least partly in its result. */
static bool regions_fit(const Py_buffer *pixels, const Py_buffer *regions, const Py_buffer *out) {
    if (pixels->ndim != 4 || out->ndim != 4 || pixels->itemsize != 1 || out->itemsize != 1 ||
        !out->len || pixels->shape[0] != out->shape[0] || pixels->shape[3] != out->shape[3] ||
        regions->len != pixels->shape[0] * REGION * 8)
        return false;
    for (int64_t at = 0; at < 2 * pixels->shape[0]; at++) {
        const int64_t *axis = (const int64_t *)regions->buf + at / 2 * REGION + at % 2;
        if (axis[CORNER] < 0 || axis[EXTENT] < 1 || axis[SCALED] < 1 ||
            axis[EXTENT] > pixels->shape[1 + at % 2] - axis[CORNER] ||
            axis[OFFSET] >= out->shape[1 + at % 2] || axis[OFFSET] <= -axis[SCALED])
            return false;
    }
    return true;
}

/* Gets the buffers of the first `count` arguments, or else none, and gives whether it did. */
static bool take(PyObject *arguments, const int *flags, int count, Py_buffer *given) {
    for (int taken = 0; taken < count; taken++) {
        PyObject *object = PyTuple_GetItem(arguments, taken);
        if (!object || PyObject_GetBuffer(object, &given[taken], flags[taken])) {
            while (taken--) PyBuffer_Release(&given[taken]);
            return false;
        }
    }
    return true;
}

static PyObject *release(Py_buffer *given, int count, bool fits, bool has_memory) {
    while (count--) PyBuffer_Release(&given[count]);
    if (!fits) return PyErr_Format(PyExc_ValueError, "the arrays do not fit each other");
    return has_memory ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

/* Takes uint8 (N, H, W, C) with any strides; contiguous float64 maps, and float32 colours (or
 * none), pivots (or none) and `CameraJob.scale`; float32 (B, T, C, H, W) to fill; and whether to
 * blend, and to repeat the edge. */
static PyObject *transform(PyObject *Py_UNUSED(module), PyObject *arguments) {
    static const int flags[] = {PyBUF_STRIDES, PyBUF_ND, PyBUF_ND, PyBUF_ND, PyBUF_ND, PyBUF_STRIDED};
    Py_buffer given[BUFFERS];
    PyObject *any;
    int blends, repeats_edge;
    if (!PyArg_ParseTuple(arguments, "OOOOOOpp", &any, &any, &any, &any, &any, &any, &blends,
                          &repeats_edge) ||
        !take(arguments, flags, BUFFERS, given))
        return NULL;
    bool fits = fit(given), has_memory;
    Py_BEGIN_ALLOW_THREADS
    has_memory = fits && transform_all(given, blends, repeats_edge);
    Py_END_ALLOW_THREADS
    return release(given, BUFFERS, fits, has_memory);
}

/* Takes uint8 (N, H, W, C), their int64 `Regions`, and uint8 (N, H, W, C) to fill; all contiguous. */
static PyObject *resize(PyObject *Py_UNUSED(module), PyObject *arguments) {
    static const int flags[] = {PyBUF_ND, PyBUF_ND, PyBUF_CONTIG};
    Py_buffer given[3], *pixels = &given[0], *regions = &given[1], *out = &given[2];
    if (!take(arguments, flags, 3, given)) return NULL;
    bool fits = regions_fit(pixels, regions, out), has_memory = true;
    Py_BEGIN_ALLOW_THREADS
    for (int64_t at = 0; fits && has_memory && at < out->shape[0]; at++)
        has_memory = resize_frame((const uint8_t *)pixels->buf + pixels->len / out->shape[0] * at,
                                  pixels->shape + 1, (const int64_t *)regions->buf + REGION * at,
                                  out->shape + 1, (uint8_t *)out->buf + out->len / out->shape[0] * at);
    Py_END_ALLOW_THREADS
    return release(given, 3, fits, has_memory);
}

static PyMethodDef methods[] = {
    {"transform", transform, METH_VARARGS, NULL},
    {"resize", resize, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_pixels", .m_methods = methods};

PyMODINIT_FUNC PyInit__pixels(void) {
    for (int value = 0; value < 256; value++) LEVELS[value] = (float)value;
    return PyModule_Create(&definition);
}
