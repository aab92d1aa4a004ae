// The passes around a network: pixels to its planes, and those to pixels.
// A thread handles one pixel, and blockIdx.z names the view.

#include "pixels.cuh"
#include "lfrt/core/cubic.py"

const int PEAK_ROWS = 16, OCTAVES = 64, HIGHLIGHTS_IN = 64;

struct Histogram {
    int octaves[OCTAVES];  // below white, from the brightest
    float peak;
};

template <int Cameras>
struct ScaleArguments {
    Frame<Cameras> frame;
    Histogram* histogram;
    int sampling_step, is_integer;
    int brightest_usual, darkest_usual, step;  // from here on, `Exposure` of pixels.py
    float max_gain, knee, min_limit;
};

// Every pixel counts toward the peak, and a few toward the octaves.
template <class T, int Cameras>
__global__ void count_levels(const __grid_constant__ ScaleArguments<Cameras> a) {
    const Frame<Cameras>& frame = a.frame;
    int x = blockIdx.x * blockDim.x + threadIdx.x, top = blockIdx.y * PEAK_ROWS;
    if (x >= frame.width) return;
    const Camera& camera = frame.cameras[blockIdx.z];
    float peak = 0;
    int sampled_row = x % a.sampling_step ? -1 : (top + a.sampling_step - 1) / a.sampling_step * a.sampling_step;
#pragma unroll 1
    for (int y = top; y < min(top + PEAK_ROWS, frame.height); ++y) {
        const char* pixel = camera.data + y * camera.row + x * camera.column;
        float level = 0;
#pragma unroll
        for (int c = 0; c < 3; ++c)
            if (c < frame.colour.channels) level = fmaxf(level, load<T>(pixel + c * camera.channel));
        peak = fmaxf(peak, level);
        if (y != sampled_row) continue;
        sampled_row += a.sampling_step;
        int octave = (__float_as_int(frame.colour.white / level) >> 23) - 127;
        if (level > 0) atomicAdd(a.histogram->octaves + max(0, min(octave + OCTAVES / 2, OCTAVES - 1)), 1);
    }
    // Positive floats order as their bits do.
    if (peak > *(volatile float*)&a.histogram->peak) atomicMax((int*)&a.histogram->peak, __float_as_int(peak));
}

// As `ColourTransform.scale_for` in pixels.py. One thread does it.
template <int Cameras>
__global__ void decide_scale(const __grid_constant__ ScaleArguments<Cameras> a) {
    if (threadIdx.x) return;
    const int* counts = a.histogram->octaves;
    int total = 0, bin = 0;
    for (int n = 0; n < OCTAVES; ++n) total += counts[n];
    for (int brighter = counts[0]; total && brighter <= total / HIGHLIGHTS_IN;) brighter += counts[++bin];
    int octave = total ? bin - OCTAVES / 2 : 0;
    float gain = 1, peak = a.histogram->peak, infinity = __int_as_float(0x7f800000);
    if (octave < a.brightest_usual || octave > a.darkest_usual)
        gain = fminf(ldexpf(1, bin / a.step * a.step - OCTAVES / 2), a.max_gain);
    float knee = a.knee * a.frame.colour.white, limit = infinity;
    if (peak * gain > knee) limit = peak;
    else knee = infinity;
    if (a.is_integer && peak <= a.min_limit) limit = a.min_limit;
    else if (a.is_integer)
        for (limit = 255; limit < peak;) limit = 4 * limit + 3;
    *(Scale*)a.frame.scale = {gain, limit, knee};
}

template <class T>
__device__ inline void add_ycbcr(const ColourTransform& colour, const Camera& camera, int y, int x,
                                 const Scale& exposure, float weight, float* sum) {
    const char* at = camera.data + y * camera.row + x * camera.column;
    float pixel[3] = {0, 0, 0};
#pragma unroll
    for (int c = 0; c < 3; ++c)
        if (c < colour.channels) pixel[c] = exposed(load<T>(at + c * camera.channel), exposure, colour.white);
#pragma unroll
    for (int k = 0; k < 3; ++k) {
        const float* m = colour.to_planes[k];
        sum[k] += weight * (m[0] * pixel[0] + m[1] * pixel[1] + m[2] * pixel[2] + m[3]);
    }
}

template <int Cameras>
struct GatherArguments {
    Frame<Cameras> frame;
    Strided planes;  // float (view, plane, y, x)
    int* non_finite;
    int plane_count, rows, columns;
};

// Past the frame's last row and column, the edge repeats.
template <class T, int Cameras>
__global__ void gather(const __grid_constant__ GatherArguments<Cameras> a) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y, view = blockIdx.z;
    if (x >= a.columns) return;
    const Frame<Cameras>& frame = a.frame;
    float ycbcr[3] = {0, 0, 0};
    add_ycbcr<T>(frame.colour, frame.cameras[view], min(frame.top + y, frame.height - 1),
                 min(frame.left + x, frame.width - 1), scale_of(frame), 1, ycbcr);
    if (!is_finite(ycbcr[0])) *a.non_finite = 1;
    const Stride* s = a.planes.strides;
#pragma unroll
    for (int k = 0; k < 3; ++k)
        if (k < a.plane_count)
            *(float*)(a.planes.data + view * s[0] + k * s[1] + y * s[2] + x * s[3]) = ycbcr[k];
}

// One view of the result.
struct Slot {
    float weights[4];
    short cameras[4];  // whose chroma is blended, when the network makes only luma
    short source;      // the view of the network's output
    short captured;    // the camera to copy untouched, or -1
};

template <int Cameras, int Slots>
struct ScatterArguments {
    Frame<Cameras> frame;
    Strided planes;  // float (view, plane·scale², y, x)
    Strided target;  // T (slot, y·scale, x·scale, channel)
    int* non_finite;
    int plane_count, scale, columns;
    Slot slots[Slots];
};

__device__ inline int mirrored(int index, int size) {
    return max(0, min(index < 0 ? -1 - index : min(index, 2 * size - 1 - index), size - 1));
}

// By MATLAB's bicubic, which the field uses for chroma.
template <class T, int Cameras>
__device__ inline void add_enlarged(const Frame<Cameras>& frame, const Camera& camera, int y, int x,
                                    int scale, const Scale& exposure, float weight, float* sum) {
    float row = (y % scale + 0.5f) / scale - 0.5f, column = (x % scale + 0.5f) / scale - 0.5f;
    int first_row = row < 0 ? -2 : -1, first_column = column < 0 ? -2 : -1;
    for (int i = first_row; i < first_row + 4; ++i)
        for (int j = first_column; j < first_column + 4; ++j)
            add_ycbcr<T>(frame.colour, camera, mirrored(frame.top + y / scale + i, frame.height),
                         mirrored(frame.left + x / scale + j, frame.width),
                         exposure, weight * matlab_weight(row - i) * matlab_weight(column - j), sum);
}

template <class T, int Cameras, int Slots, bool Enlarges>
__global__ void scatter(const __grid_constant__ ScatterArguments<Cameras, Slots> a) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y;
    if (x >= a.columns) return;
    const Frame<Cameras>& frame = a.frame;
    const Slot& slot = a.slots[blockIdx.z];
    const Stride *s = a.planes.strides, *t = a.target.strides;
    char* pixel = a.target.data + blockIdx.z * t[0] + y * t[1] + x * t[2];

    if (slot.captured >= 0) {
        const Camera& camera = frame.cameras[slot.captured];
        const char* at = camera.data + (frame.top + y) * camera.row + (frame.left + x) * camera.column;
        for (int c = 0; c < frame.colour.channels; ++c)
            *(T*)(pixel + c * t[3]) = *(const T*)(at + c * camera.channel);
        return;
    }

    float ycbcr[3] = {0, 0, 0};
    Scale exposure = scale_of(frame);
    if (a.plane_count < frame.colour.channels) {
#pragma unroll
        for (int n = 0; n < 4; ++n) {
            const Camera& camera = frame.cameras[slot.cameras[n]];
            float weight = slot.weights[n];
            if (weight == 0) continue;
            if (Enlarges) add_enlarged<T>(frame, camera, y, x, a.scale, exposure, weight, ycbcr);
            else add_ycbcr<T>(frame.colour, camera, frame.top + y, frame.left + x, exposure, weight, ycbcr);
        }
    }
    const char* at = a.planes.data + slot.source * s[0];
    if (!Enlarges) at += y * s[2] + x * s[3];
    else at += (y % a.scale * a.scale + x % a.scale) * s[1] + y / a.scale * s[2] + x / a.scale * s[3];
#pragma unroll
    for (int k = 0; k < 3; ++k) {
        if (k >= a.plane_count) break;
        ycbcr[k] = *(const float*)(at + k * a.scale * a.scale * s[1]);
        if (!is_finite(ycbcr[k])) *a.non_finite = 1;
    }
    store_pixel<T>(pixel, t[3], frame.colour, ycbcr, exposure);
}
