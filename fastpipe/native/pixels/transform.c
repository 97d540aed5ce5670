/* Geometry and colour: from frames of one size to float planes. */
#include "pixels.h"

#ifdef __SSE__
#include <xmmintrin.h>
#endif

enum { LANES = 8 };
enum { LEAST_STREAMED = 1 << 20 }; /* bytes of results, which would not stay in a core's cache */
enum { STRETCH = 256 };      /* pixels of a row that are interpolated at a time */
enum { BAND_PIXELS = 1024 }; /* of a result at a time, to stay in the fastest cache */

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

/* Takes uint8 (N, H, W, C) with any strides; contiguous float64 maps, and float32 colours (or
 * none), pivots (or none) and `CameraJob.scale`; float32 (B, T, C, H, W) to fill; and whether to
 * blend, and to repeat the edge. Without blending, the maps must keep to whole pixels. */
PyObject *transform(PyObject *Py_UNUSED(module), PyObject *arguments) {
    static const int flags[] = {PyBUF_STRIDES, PyBUF_ND, PyBUF_ND,
                                PyBUF_ND,      PyBUF_ND, PyBUF_STRIDED};
    Py_buffer given[BUFFERS];
    PyObject *any;
    int blends, repeats_edge;
    if (!PyArg_ParseTuple(arguments, "OOOOOOpp", &any, &any, &any, &any, &any, &any, &blends,
                          &repeats_edge) ||
        !take_buffers(arguments, flags, BUFFERS, given))
        return NULL;
    bool fits = fit(given), has_memory;
    Py_BEGIN_ALLOW_THREADS
    has_memory = fits && transform_all(given, blends, repeats_edge);
    Py_END_ALLOW_THREADS
    return release_buffers(given, BUFFERS, fits, has_memory);
}
