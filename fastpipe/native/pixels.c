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
#ifdef __SSE__
#include <xmmintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))
/* Such a function is also compiled for AVX2, with all that it inlines. The processor decides. */
#if defined(__x86_64__) && defined(__GLIBC__) && __has_attribute(target_clones)
#define WIDE __attribute__((target_clones("avx2", "default")))
#else
#define WIDE
#endif

enum { LANES = 8 };
enum { LEAST_STREAMED = 1 << 20 }; /* bytes of results, which would not stay in a core's cache */
enum { STRETCH = 256 };      /* pixels of a row that are interpolated at a time */
enum { BAND_PIXELS = 1024 }; /* of a result at a time, to stay in the fastest cache */

INLINE int64_t clamp(int64_t value, int64_t least, int64_t most) {
    return value < least ? least : value < most ? value : most;
}

/* One or three channels of a frame. */
typedef struct {
    const uint8_t *bytes;
    int64_t height, width;
    Py_ssize_t row, pixel, channel; /* strides */
} Frame;

/* The part of a frame that a result shows, with each pixel's channels in the low bytes of a word.
 * It may reach outside the frame, so that sampling it needs no special cases. */
typedef struct {
    int64_t left, top, width, height;
    uint32_t *words;
} Patch;

/* `map` is one of `Geometry.matrix`, in which pixels' centres are at halves. Gives x or y. */
INLINE double source(const double *map, int64_t column, int64_t row) {
    return map[0] * ((double)column + 0.5) + map[1] * ((double)row + 0.5) + map[2] - 0.5;
}

/* The first pixel and the count of them that a result needs, along the axis of `map`. */
INLINE void span(const double *map, int64_t height, int64_t width, int64_t stored, bool blends,
                 int64_t *first, int64_t *count) {
    int64_t column = map[0] < 0 ? width - 1 : 0, row = map[1] < 0 ? height - 1 : 0;
    int64_t least = llrint(source(map, column, row));
    int64_t most = llrint(source(map, width - 1 - column, height - 1 - row));
    /* `blend_row` keeps to the patch, so it needs no more than a border around the frame. */
    *first = blends ? clamp(least - 1, -1, stored) : least;
    *count = (blends ? clamp(most + 1, -1, stored) + 1 : most) + 1 - *first;
}

INLINE void pack_row(const uint8_t *restrict from, int64_t pixel, int64_t channel, int channels,
                     int64_t count, uint32_t *restrict out) {
    int64_t at = 0;
    if (channels == 3 && channel == 1 && pixel >= 3 && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__)
#pragma GCC unroll 8
        for (; at < count - 1; at++) memcpy(out + at, from + at * pixel, 4);
    for (; at < count; at++) {
        const uint8_t *first = from + at * pixel;
        out[at] = *first;
        if (channels == 3) out[at] |= (uint32_t)(first[channel] << 8 | first[2 * channel] << 16);
    }
}

/* Outside the frame it is black, or repeats the edge. */
INLINE void pack(const Frame *frame, int channels, bool repeats_edge, const Patch *patch) {
    int64_t width = patch->width, first = clamp(-patch->left, 0, width);
    int64_t end = clamp(frame->width - patch->left, first, width);
    for (int64_t y = patch->top; y < patch->top + patch->height; y++) {
        uint32_t *out = patch->words + (y - patch->top) * width;
        int64_t nearest = clamp(y, 0, frame->height - 1);
        if (first == end || (y != nearest && !repeats_edge)) {
            memset(out, 0, (size_t)width * sizeof *out);
            continue;
        }
        const uint8_t *from =
            frame->bytes + nearest * frame->row + (patch->left + first) * frame->pixel;
        if (frame->pixel == 1)
            pack_row(from, 1, frame->channel, channels, end - first, out + first);
        else if (frame->pixel == 3 && frame->channel == 1)
            pack_row(from, 3, 1, channels, end - first, out + first);
        else
            pack_row(from, frame->pixel, frame->channel, channels, end - first, out + first);
        for (int64_t x = 0; x < first; x++) out[x] = repeats_edge ? out[first] : 0;
        for (int64_t x = end; x < width; x++) out[x] = repeats_edge ? out[end - 1] : 0;
    }
}

INLINE float level(uint32_t word, int channel) {
    return (float)(int32_t)(word >> 8 * channel & 255);
}

/* One row of a result, whose planes are `plane` apart: for crops, flips and quarter turns. */
INLINE void copy_row(const uint32_t *restrict words, int64_t step, int channels, int64_t count,
                     float *restrict out, int64_t plane) {
#pragma GCC ivdep
    for (int64_t at = 0; at < count; at++)
        for (int channel = 0; channel < channels; channel++)
            out[channel * plane + at] = level(words[at * step], channel);
}

INLINE float within(float value, float most) {
    value = value > 0 ? value : 0;
    return value < most ? value : most;
}

/* The same with bilinear interpolation, for up to STRETCH pixels from (x, y) in the patch. */
INLINE void blend_row(const Patch *patch, float x, float y, float step_x, float step_y,
                      int channels, int count, float *restrict out, int64_t plane) {
    int32_t width = (int32_t)patch->width, places[STRETCH];
    float last_x = (float)(width - 2), last_y = (float)(patch->height - 2);
    float right[STRETCH], down[STRETCH];
    uint32_t above[2 * STRETCH], below[2 * STRETCH];
    for (int at = 0; at < count; at++) {
        float across = within(x + (float)at * step_x, last_x);
        float along = within(y + (float)at * step_y, last_y);
        right[at] = across - (float)(int32_t)across, down[at] = along - (float)(int32_t)along;
        places[at] = (int32_t)along * width + (int32_t)across;
    }
#pragma GCC unroll 4
    for (int64_t at = 0; at < count; at++) {
        memcpy(above + 2 * at, patch->words + places[at], 8);
        memcpy(below + 2 * at, patch->words + width + places[at], 8);
    }
#pragma GCC ivdep
    for (int64_t at = 0; at < count; at++)
        for (int channel = 0; channel < channels; channel++) {
            float top = level(above[2 * at], channel), bottom = level(below[2 * at], channel);
            top += right[at] * (level(above[2 * at + 1], channel) - top);
            bottom += right[at] * (level(below[2 * at + 1], channel) - bottom);
            out[channel * plane + at] = top + down[at] * (bottom - top);
        }
}

/* `rows` rows of a result from `top` on, as planes of levels. */
INLINE void sample(const Patch *patch, const double *map, bool blends, int channels, int64_t top,
                   int64_t rows, int64_t width, float *planes) {
    int64_t plane = rows * width, step = llrint(map[3]) * patch->width + llrint(map[0]);
    int64_t next = llrint(map[4]) * patch->width + llrint(map[1]);
    int64_t start = (llrint(source(map + 3, 0, top)) - patch->top) * patch->width +
                    llrint(source(map, 0, top)) - patch->left;
    for (int64_t row = top; row < top + rows; row++, planes += width, start += next)
        if (blends)
            for (int64_t at = 0; at < width; at += STRETCH)
                blend_row(patch, (float)(source(map, at, row) - (double)patch->left),
                          (float)(source(map + 3, at, row) - (double)patch->top), (float)map[0],
                          (float)map[3], channels, (int)clamp(width - at, 0, STRETCH), planes + at,
                          plane);
        else if (step == 1) /* as constants, these steps are vectorised */
            copy_row(patch->words + start, 1, channels, width, planes, plane);
        else if (step == -1)
            copy_row(patch->words + start, -1, channels, width, planes, plane);
        else
            copy_row(patch->words + start, step, channels, width, planes, plane);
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

/* One plane of a result that mixes no colours. If it `streams`, it is written past the caches. */
INLINE void scale(const float *plane, int64_t count, float gain, float black, bool streams,
                  float *restrict out) {
    int64_t at = 0;
#ifdef __SSE__
    for (; streams && (uintptr_t)out % 16 == 0 && at + 4 <= count; at += 4)
        _mm_stream_ps(out + at, gain * _mm_loadu_ps(plane + at) + black);
#endif
    (void)streams;
    for (; at < count; at++) out[at] = gain * plane[at] + black;
}

enum { PIXELS, MAPS, COLOURS, PIVOTS, SCALE, OUT, BUFFERS };

/* Whether the buffers' shapes agree, so that no access can fall outside them. */
static bool fit(const Py_buffer *given) {
    const Py_buffer *pixels = &given[PIXELS], *out = &given[OUT];
    if (pixels->ndim != 4 || pixels->itemsize != 1 || out->ndim != 5 || out->itemsize != 4)
        return false;
    Py_ssize_t frames = pixels->shape[0], stored = pixels->shape[3], channels = out->shape[2];
    bool mixes =
        (stored == 1 || stored == 3) && given[COLOURS].len == frames * channels * stored * 4;
    return pixels->len && out->len && (given[COLOURS].len ? mixes : stored == channels) &&
           out->shape[0] * out->shape[1] == frames && given[MAPS].len == frames * 6 * 8 &&
           (!given[PIVOTS].len || given[PIVOTS].len == given[COLOURS].len) &&
           given[SCALE].len == 3 * channels * 4 && (out->shape[4] == 1 || out->strides[4] == 4) &&
           (out->shape[3] == 1 || out->strides[3] == 4 * out->shape[4]);
}

/* Colours `count` sampled pixels of frame `number` into its result. If colours are not mixed,
 * `planes` has only the channels from `first` to `end`. */
INLINE void colour(const Py_buffer *given, int64_t number, int64_t first, int64_t end,
                   const float *planes, int64_t count, char *result) {
    int64_t stored = given[PIXELS].shape[3], channels = given[OUT].shape[2];
    const float *colours = given[COLOURS].buf, *pivots = given[PIVOTS].buf;
    const float *black = given[SCALE].buf, *white = black + channels, *gain = white + channels;
    Py_ssize_t stride = given[OUT].strides[2];
    if (!given[COLOURS].len) {
        for (int64_t at = first; at < end; at++, planes += count)
            scale(planes, count, gain[at], black[at], given[OUT].len >= LEAST_STREAMED,
                  (float *)(result + at * stride));
        return;
    }
    double sums[3] = {0};
    for (int64_t at = 0; given[PIVOTS].len && at < stored; at++)
        sums[at] = sum(planes + at * count, count);
    for (int64_t channel = 0; channel < channels; channel++, result += stride) {
        int64_t row = (number * channels + channel) * stored;
        double offset = black[channel];
        for (int64_t at = 0; given[PIVOTS].len && at < stored; at++)
            offset += pivots[row + at] * sums[at];
        mix(planes, stored, count, colours + row, (float)offset, black[channel], white[channel],
            (float *)result);
    }
}

/* The `channels` channels from `first` on, of frame `number`. False if memory ran out. */
INLINE bool transform_frame(const Py_buffer *given, int64_t number, int64_t first, int channels,
                            bool blends, bool repeats_edge) {
    const Py_buffer *out = &given[OUT];
    const Py_ssize_t *shape = given[PIXELS].shape, *strides = given[PIXELS].strides;
    const double *map = (const double *)given[MAPS].buf + 6 * number;
    Frame frame = {(const uint8_t *)given[PIXELS].buf + number * strides[0] + first * strides[3],
                   shape[1], shape[2], strides[1], strides[2], strides[3]};
    int64_t height = out->shape[3], width = out->shape[4];
    int64_t band = given[PIVOTS].len ? height : 1 + BAND_PIXELS / width; /* contrast needs all */
    Patch patch;
    span(map, height, width, frame.width, blends, &patch.left, &patch.width);
    span(map + 3, height, width, frame.height, blends, &patch.top, &patch.height);
    int64_t words = patch.width * patch.height;
    if (words > INT32_MAX || !(patch.words = malloc((size_t)(words + band * width * channels) * 4)))
        return false;
    pack(&frame, channels, repeats_edge, &patch);
    float *planes = (float *)(patch.words + words);
    char *result = (char *)out->buf + number / out->shape[1] * out->strides[0] +
                   number % out->shape[1] * out->strides[1];
    for (int64_t top = 0; top < height; top += band) {
        int64_t rows = clamp(height - top, 0, band);
        sample(&patch, map, blends, channels, top, rows, width, planes);
        colour(given, number, first, first + channels, planes, rows * width,
               result + top * width * 4);
    }
    free(patch.words);
#ifdef __SSE__
    _mm_sfence(); /* streamed stores are not otherwise ordered */
#endif
    return true;
}

WIDE static bool transform_all(const Py_buffer *given, bool blends, bool repeats_edge) {
    int64_t stored = given[PIXELS].shape[3], at;
    for (int64_t number = 0; number < given[PIXELS].shape[0]; number++) {
        for (at = 0; at + 3 <= stored; at += 3)
            if (!transform_frame(given, number, at, 3, blends, repeats_edge)) return false;
        for (; at < stored; at++)
            if (!transform_frame(given, number, at, 1, blends, repeats_edge)) return false;
    }
    return true;
}

/* One axis of one of `Regions`, as a weighted sum of `taps` pixels for each pixel of the result. */
typedef struct {
    int64_t first, end; /* of the result; the rest is black */
    int64_t taps;
    int64_t *starts; /* from the region's corner, for `first` onwards */
    float *weights;
    int16_t *shares; /* the same in 32,768ths */
} Filter;

enum { CORNER = 0, EXTENT = 2, SCALED = 4, OFFSET = 6, REGION = 8 };

/* A triangle as wide as two pixels of the original or of the result, whichever are larger. */
INLINE Filter make_filter(const int64_t *axis, int64_t length) {
    int64_t extent = axis[EXTENT], end = axis[OFFSET] + axis[SCALED];
    double step = (double)extent / (double)axis[SCALED], reach = step > 1 ? step : 1;
    int64_t taps = (int64_t)ceil(2 * reach);
    taps = clamp(taps, 1, extent);
    Filter filter = {clamp(axis[OFFSET], 0, length), clamp(end, 0, length), taps,
                     malloc((size_t)(length * (8 + taps * (4 + 2)))), NULL, NULL};
    if (!filter.starts) return filter;
    float *weights = filter.weights = (float *)(filter.starts + length), slope = (float)(1 / reach);
    int16_t *shares = filter.shares = (int16_t *)(weights + length * taps);
    for (int64_t at = filter.first; at < filter.end; at++, weights += taps, shares += taps) {
        double centre = ((double)(at - axis[OFFSET]) + 0.5) * step;
        int64_t start = clamp((int64_t)(centre - reach + 0.5), 0, extent - taps), spent = 0;
        filter.starts[at - filter.first] = start;
        float total = 0, so_far = 0, distance = (float)((double)start + 0.5 - centre);
        for (int64_t tap = 0; tap < taps; tap++, distance++)
            total += weights[tap] = within(1 - fabsf(distance) * slope, 1);
        for (int64_t tap = 0; tap < taps; spent += shares[tap++]) {
            so_far += weights[tap] /= total; /* rounding this keeps the shares' sum at one */
            shares[tap] = (int16_t)((int64_t)(within(so_far, 1) * INT16_MAX + 0.5f) - spent);
        }
    }
    return filter;
}

/* `level * weight`, in 128ths of a level, for a weight in 32,768ths. It is one instruction. */
INLINE int16_t share(uint8_t level, int16_t weight) {
    int16_t fine = (int16_t)(level * 128);
    return (int16_t)((((int32_t)fine * weight >> 14) + 1) >> 1);
}

/* The weighted sum of `taps` rows, which are `row` apart. Twice as many integers fit a vector. */
INLINE void filter_down(const uint8_t *restrict from, int64_t row, int64_t count, int64_t taps,
                        const int16_t *weights, int16_t *restrict sums, float *restrict out) {
    for (int64_t tap = 0; tap < taps; tap += 2, from += 2 * row) {
        bool is_pair = tap + 1 < taps;
        const uint8_t *restrict next = from + is_pair * row;
        int16_t first = weights[tap], second = is_pair ? weights[tap + 1] : 0;
        for (int64_t at = 0; at < count; at++)
            sums[at] = (int16_t)((tap ? sums[at] : 0) + share(from[at], first) +
                                 share(next[at], second));
    }
    for (int64_t at = 0; at < count; at++) out[at] = sums[at];
}

typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));

/* Four channels at a time, so it reads and writes up to three values past the ends of the rows. */
INLINE void filter_across(const float *row, const Filter filter, int64_t taps, int64_t channels,
                          float *out) {
    const float *weights = filter.weights;
#pragma GCC unroll 4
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
    for (int64_t at = 0; at < count; at++) {
        int32_t level = (int32_t)(from[at] + 64) >> 7;
        out[at] = (uint8_t)(level < 255 ? level : 255);
    }
}

/* `stored` and `size` are the height, width and channels of the frame and of its result. */
WIDE static bool resize_frame(const uint8_t *frame, const Py_ssize_t *stored, const int64_t *region,
                              const Py_ssize_t *size, uint8_t *out) {
    int64_t channels = stored[2], row = stored[1] * channels, count = region[EXTENT + 1] * channels;
    Filter down = make_filter(region, size[0]), across = make_filter(region + 1, size[1]);
    float *tall = calloc((size_t)(2 * count + size[1] * channels + 8), sizeof *tall);
    bool has_memory = down.starts && across.starts && tall;
    if (down.end - down.first < size[0] || across.end - across.first < size[1])
        memset(out, 0, (size_t)(size[0] * size[1] * channels));
    frame += region[CORNER] * row + region[CORNER + 1] * channels;
    for (int64_t at = 0; has_memory && at < down.end - down.first; at++) {
        float *done = tall + count + 4;
        int16_t *sums = (int16_t *)(done + size[1] * channels + 4);
        filter_down(frame + down.starts[at] * row, row, count, down.taps,
                    down.shares + at * down.taps, sums, tall);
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
 * blend, and to repeat the edge. Without blending, the maps must keep to whole pixels. */
static PyObject *transform(PyObject *Py_UNUSED(module), PyObject *arguments) {
    static const int flags[] = {PyBUF_STRIDES, PyBUF_ND, PyBUF_ND,
                                PyBUF_ND,      PyBUF_ND, PyBUF_STRIDED};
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

/* Takes contiguous uint8 (N, H, W, C), their int64 `Regions`, and such an array to fill. */
static PyObject *resize(PyObject *Py_UNUSED(module), PyObject *arguments) {
    static const int flags[] = {PyBUF_ND, PyBUF_ND, PyBUF_CONTIG};
    Py_buffer given[3], *pixels = &given[0], *regions = &given[1], *out = &given[2];
    if (!take(arguments, flags, 3, given)) return NULL;
    bool fits = regions_fit(pixels, regions, out), has_memory = true;
    Py_BEGIN_ALLOW_THREADS
    for (int64_t at = 0; fits && has_memory && at < out->shape[0]; at++)
        has_memory = resize_frame((uint8_t *)pixels->buf + pixels->len / out->shape[0] * at,
                                  pixels->shape + 1, (int64_t *)regions->buf + REGION * at,
                                  out->shape + 1,
                                  (uint8_t *)out->buf + out->len / out->shape[0] * at);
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
    PyObject *module = PyModule_Create(&definition);
#ifdef Py_GIL_DISABLED
    if (module) PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    return module;
}
