/* Resizing a region of each frame: bilinear and antialiased, as in Pillow. */
#include "pixels.h"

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

/* Takes contiguous uint8 (N, H, W, C), their int64 `Regions`, and such an array to fill. */
PyObject *resize(PyObject *Py_UNUSED(module), PyObject *arguments) {
    static const int flags[] = {PyBUF_ND, PyBUF_ND, PyBUF_CONTIG};
    Py_buffer given[3], *pixels = &given[0], *regions = &given[1], *out = &given[2];
    if (!take_buffers(arguments, flags, 3, given)) return NULL;
    bool fits = regions_fit(pixels, regions, out), has_memory = true;
    Py_BEGIN_ALLOW_THREADS
    for (int64_t at = 0; fits && has_memory && at < out->shape[0]; at++)
        has_memory = resize_frame((uint8_t *)pixels->buf + pixels->len / out->shape[0] * at,
                                  pixels->shape + 1, (int64_t *)regions->buf + REGION * at,
                                  out->shape + 1,
                                  (uint8_t *)out->buf + out->len / out->shape[0] * at);
    Py_END_ALLOW_THREADS
    return release_buffers(given, 3, fits, has_memory);
}
