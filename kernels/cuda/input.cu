// A camera's own buffer to plain pixels. A thread handles one pixel.
// With a rig there are two passes, so that the 64 taps of its filter read finished samples.

#include "pixels.cuh"

// One channel of a camera's buffer. Chroma may have one sample for two rows, or two columns.
struct Plane {
    const char* data;
    Stride row, column;
    int row_shift, column_shift;
};

struct alignas(16) Samples {
    float channels[4];  // three, and a spare that makes them one load
};

const int RIG_TERMS = 12;

struct InputArguments {
    Plane planes[3];
    Strided target;        // T (y, x, channel)
    Samples* samples;      // (y, x), between the two passes
    const float* offsets;  // (2, RIG_TERMS, RIG_TERMS) as in rig.py
    float matrix[3][4], white;
    float gains[3], exponent, shading[5];  // `Curve` of conversion.py
    float per_radius;                      // one over half the frame's diagonal
    int height, width, channels, bayer;
};

__device__ inline int reflected(int index, int size) { return min(index < 0 ? -index : index, 2 * size - 2 - index); }

// Malvar, He and Cutler's filters.
template <class T>
__device__ inline Samples demosaiced(const InputArguments& a, int y, int x) {
    const Plane& p = a.planes[0];
    auto at = [&](int i, int j) {
        return load<T>(p.data + reflected(y + i, a.height) * p.row + reflected(x + j, a.width) * p.column);
    };
    float centre = at(0, 0), corners = at(-1, -1) + at(-1, 1) + at(1, -1) + at(1, 1);
    float beside = at(0, -1) + at(0, 1), above = at(-1, 0) + at(1, 0);
    float far_beside = at(0, -2) + at(0, 2), far_above = at(-2, 0) + at(2, 0);
    float green = (4 * centre + 2 * (beside + above) - far_beside - far_above) / 8;
    float across = (5 * centre + 4 * beside - corners - far_beside + 0.5f * far_above) / 8;
    float down = (5 * centre + 4 * above - corners - far_above + 0.5f * far_beside) / 8;
    float opposite = (6 * centre + 2 * corners - 1.5f * (far_beside + far_above)) / 8;
    int site = (y % 2 * 2 + x % 2) ^ a.bayer;  // 0 is red, and 3 is blue
    return {site == 0 ? centre : site == 1 ? across : site == 2 ? down : opposite,
            site == 1 || site == 2 ? centre : green,
            site == 3 ? centre : site == 2 ? across : site == 1 ? down : opposite};
}

template <class T>
__device__ inline Samples from_planes(const InputArguments& a, int y, int x) {
    Samples samples;
#pragma unroll
    for (int c = 0; c < 3; ++c) {
        const Plane& p = a.planes[c];
        samples.channels[c] = load<T>(p.data + (y >> p.row_shift) * p.row + (x >> p.column_shift) * p.column);
    }
    return samples;
}

template <class T>
__device__ inline void store_samples(const InputArguments& a, int y, int x, const Samples& samples) {
    const Stride* t = a.target.strides;
    const float *s = samples.channels, *terms = a.shading;
    float across = (x - 0.5f * (a.width - 1)) * a.per_radius, down = (y - 0.5f * (a.height - 1)) * a.per_radius;
    float square = across * across + down * down;
    float shading = (terms[0] + terms[2] * across) * across + (terms[1] + terms[3] * down) * down + terms[4] * square * square;
    float light = power_of_two(1.44269504f * shading);
#pragma unroll
    for (int c = 0; c < 3; ++c) {
        if (c >= a.channels) break;
        const float* m = a.matrix[c];
        float value = m[0] * s[0] + m[1] * s[1] + m[2] * s[2] + m[3];
        if (a.exponent != 1) value = value <= 0 ? 0 : a.white * __powf(value * reciprocal(a.white), a.exponent);
        store<T>(a.target.data + y * t[0] + x * t[1] + c * t[2], value * a.gains[c] * light, a.white);
    }
}

template <class T, bool IsBayer, bool HasRig>
__global__ void unpack(const __grid_constant__ InputArguments a) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y;
    if (x >= a.width) return;
    Samples samples = IsBayer ? demosaiced<T>(a, y, x) : from_planes<T>(a, y, x);
    if (HasRig) a.samples[y * a.width + x] = samples;
    else store_samples<T>(a, y, x, samples);
}

// A Chebyshev series over rows and columns, at a place from -1 to 1.
__device__ inline float series_at(const float* terms, const float* rows, const float* columns) {
    struct alignas(16) Row {
        float terms[RIG_TERMS];
    };
    float sum = 0;
#pragma unroll
    for (int i = 0; i < RIG_TERMS; ++i) {
        Row row = ((const Row*)terms)[i];
        float along = 0;
#pragma unroll
        for (int j = 0; j < RIG_TERMS; ++j) along += row.terms[j] * columns[j];
        sum += along * rows[i];
    }
    return sum;
}

__device__ inline void chebyshev(float place, float* values) {
    values[0] = 1;
    values[1] = place;
#pragma unroll
    for (int n = 2; n < RIG_TERMS; ++n) values[n] = 2 * place * values[n - 1] - values[n - 2];
}

constexpr int LOBES = 4;
constexpr int TAPS = 2 * LOBES;

// The weights of OpenCV's Lanczos filter, for a place `fraction` past the fourth tap.
__device__ inline void lanczos(float fraction, float* weights) {
    float total = 0, offset = fminf(fmaxf(fraction, 1e-3f), 1 - 1e-3f);
#pragma unroll
    for (int n = 0; n < TAPS; ++n) {
        // sin(π·distance) has the same size at every tap, so only its sign is left.
        float distance = offset + (LOBES - 1 - n), sign = n % 2 ? 1.0f : -1.0f;
        weights[n] = sign * __sinf(distance * (3.14159265f / LOBES)) * reciprocal(distance * distance);
        total += weights[n];
    }
    float share = reciprocal(total);
#pragma unroll
    for (int n = 0; n < TAPS; ++n) weights[n] *= share;
}

template <class T>
__global__ void __launch_bounds__(256, 4) resample(const __grid_constant__ InputArguments a) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y;
    if (x >= a.width) return;
    float row_terms[RIG_TERMS], column_terms[RIG_TERMS];
    chebyshev(2 * y * reciprocal(a.height - 1) - 1, row_terms);
    chebyshev(2 * x * reciprocal(a.width - 1) - 1, column_terms);
    float column = x + series_at(a.offsets, row_terms, column_terms);
    float row = y + series_at(a.offsets + RIG_TERMS * RIG_TERMS, row_terms, column_terms);
    column = fminf(fmaxf(column, -LOBES), a.width + LOBES);
    row = fminf(fmaxf(row, -LOBES), a.height + LOBES);

    float across[TAPS], down[TAPS];
    lanczos(column - floorf(column), across);
    lanczos(row - floorf(row), down);
    int top = (int)floorf(row) - LOBES + 1, left = (int)floorf(column) - LOBES + 1;
    Samples sum = {};
#pragma unroll
    for (int i = 0; i < TAPS; ++i) {
        const Samples* line = a.samples + max(0, min(top + i, a.height - 1)) * a.width;
        Samples along = {};
#pragma unroll
        for (int j = 0; j < TAPS; ++j) {
            Samples tap = line[max(0, min(left + j, a.width - 1))];
#pragma unroll
            for (int c = 0; c < 3; ++c) along.channels[c] += across[j] * tap.channels[c];
        }
#pragma unroll
        for (int c = 0; c < 3; ++c) sum.channels[c] += down[i] * along.channels[c];
    }
    store_samples<T>(a, y, x, sum);
}

struct ShrinkArguments {
    Camera source, target;
    int height, width, channels;  // of the source
    int columns, zoom;
};

// Each pixel becomes the mean of zoom x zoom. Past the frame, its edge repeats.
template <class T>
__global__ void shrink(const __grid_constant__ ShrinkArguments a) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y;
    if (x >= a.columns) return;
    char* pixel = (char*)a.target.data + y * a.target.row + x * a.target.column;
    for (int c = 0; c < a.channels; ++c) {
        float sum = 0;
        for (int down = 0; down < a.zoom; ++down) {
            const char* row = a.source.data + min(y * a.zoom + down, a.height - 1) * a.source.row + c * a.source.channel;
            for (int across = 0; across < a.zoom; ++across)
                sum += load<T>(row + min(x * a.zoom + across, a.width - 1) * a.source.column);
        }
        store<T>(pixel + c * a.target.channel, sum / (a.zoom * a.zoom), 65535);
    }
}
