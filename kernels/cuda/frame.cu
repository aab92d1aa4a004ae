// The passes around a network: pixels to its planes, and those to pixels.
// A thread handles one pixel, and blockIdx.z names the view.

#include "pixels.cuh"

const int PEAK_ROWS = 16;

// Raises *frame.peak to the brightest value. Positive floats order as their bits do.
template <class T, int Cameras>
__global__ void brightest(const __grid_constant__ Frame<Cameras> frame) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, top = blockIdx.y * PEAK_ROWS;
    if (x >= frame.width) return;
    const Camera& camera = frame.cameras[blockIdx.z];
    float most = 0;
    for (int y = top; y < min(top + PEAK_ROWS, frame.height); ++y)
        for (int c = 0; c < frame.colour.channels; ++c)
            most = fmaxf(most, load<T>(camera.data + y * camera.row + x * camera.column + c * camera.channel));
    if (most > *(volatile const float*)frame.peak) atomicMax((int*)frame.peak, __float_as_int(most));
}

template <class T>
__device__ inline void add_ycbcr(const Colour& colour, const Camera& camera, int y, int x,
                                 float gain, float weight, float* sum) {
    const char* at = camera.data + y * camera.row + x * camera.column;
    float pixel[3] = {0, 0, 0};
#pragma unroll
    for (int c = 0; c < 3; ++c)
        if (c < colour.channels) pixel[c] = gain * load<T>(at + c * camera.channel);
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
                 min(frame.left + x, frame.width - 1), gain_of(frame), 1, ycbcr);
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

// MATLAB's bicubic kernel, which the field uses for chroma.
__device__ inline float cubic(float distance) {
    float t = fabsf(distance);
    return t <= 1 ? (1.5f * t - 2.5f) * t * t + 1 : ((-0.5f * t + 2.5f) * t - 4) * t + 2;
}

__device__ inline int mirrored(int index, int size) {
    return max(0, min(index < 0 ? -1 - index : min(index, 2 * size - 1 - index), size - 1));
}

template <class T, int Cameras>
__device__ inline void add_enlarged(const Frame<Cameras>& frame, const Camera& camera, int y, int x,
                                    int scale, float gain, float weight, float* sum) {
    float row = (y % scale + 0.5f) / scale - 0.5f, column = (x % scale + 0.5f) / scale - 0.5f;
    int first_row = row < 0 ? -2 : -1, first_column = column < 0 ? -2 : -1;
    for (int i = first_row; i < first_row + 4; ++i)
        for (int j = first_column; j < first_column + 4; ++j)
            add_ycbcr<T>(frame.colour, camera, mirrored(frame.top + y / scale + i, frame.height),
                         mirrored(frame.left + x / scale + j, frame.width),
                         gain, weight * cubic(row - i) * cubic(column - j), sum);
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

    float ycbcr[3] = {0, 0, 0}, gain = gain_of(frame);
    if (a.plane_count < frame.colour.channels) {
#pragma unroll
        for (int n = 0; n < 4; ++n) {
            const Camera& camera = frame.cameras[slot.cameras[n]];
            float weight = slot.weights[n];
            if (weight == 0) continue;
            if (Enlarges) add_enlarged<T>(frame, camera, y, x, a.scale, gain, weight, ycbcr);
            else add_ycbcr<T>(frame.colour, camera, frame.top + y, frame.left + x, gain, weight, ycbcr);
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
    store_pixel<T>(pixel, t[3], frame.colour, ycbcr, reciprocal(gain), white_of(frame.colour, gain));
}
