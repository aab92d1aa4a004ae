// The passes of a frame: raw buffers to pixels, pixels to the network's planes, and those to pixels.
// Strides are in bytes. A thread handles one pixel, and blockIdx.z names the view.

typedef long long Stride;

struct Half {
    unsigned short bits;
};

#ifdef __CUDACC__  // two instructions spare every install the CUDA headers
__device__ inline float widen(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}
__device__ inline unsigned short narrow(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
#endif

template <class T>
__device__ inline float load(const char* at) { return *(const T*)at; }
template <>
__device__ inline float load<Half>(const char* at) { return widen(((const Half*)at)->bits); }

template <class T>  // unsigned integers round, and saturate at white
__device__ inline void store(char* at, float value, float white) {
    *(T*)at = (T)rintf(fminf(fmaxf(value, 0.0f), white));
}
template <>
__device__ inline void store<float>(char* at, float value, float) { *(float*)at = value; }
template <>
__device__ inline void store<Half>(char* at, float value, float) { ((Half*)at)->bits = narrow(value); }

__device__ inline bool is_finite(float value) { return fabsf(value) <= 3.4028235e38f; }

struct Camera {
    const char* data;
    Stride row, column, channel;
};

struct Strided {
    char* data;
    Stride strides[4];
};

// Affine maps between stored pixel values and YCbCr. Column 3 is the offset.
struct Colour {
    float to_planes[3][4], to_pixels[3][4];
    int channels;
    float white, usual[2], most_gain;
};

template <int Cameras>
struct Frame {
    Camera cameras[Cameras];
    Colour colour;
    int height, width;
    int top, left;      // of the planes' first pixel
    const float* peak;  // the frame's brightest value, or null
};

// As `Colour.gain` in pixels.py.
template <int Cameras>
__device__ inline float gain_of(const Frame<Cameras>& frame) {
    if (!frame.peak) return 1;
    const Colour& colour = frame.colour;
    float peak = *frame.peak;
    if ((colour.usual[0] <= peak && peak <= colour.usual[1]) || !(peak > 0 && is_finite(peak))) return 1;
    return fminf(ldexpf(1, ilogbf(colour.white / peak)), colour.most_gain);
}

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

template <class T, int Cameras, int Slots>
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
            if (a.scale > 1) add_enlarged<T>(frame, camera, y, x, a.scale, gain, weight, ycbcr);
            else add_ycbcr<T>(frame.colour, camera, frame.top + y, frame.left + x, gain, weight, ycbcr);
        }
    }
    const char* at = a.planes.data + slot.source * s[0];
    if (a.scale == 1) at += y * s[2] + x * s[3];
    else at += (y % a.scale * a.scale + x % a.scale) * s[1] + y / a.scale * s[2] + x / a.scale * s[3];
#pragma unroll
    for (int k = 0; k < 3; ++k) {
        if (k >= a.plane_count) break;
        ycbcr[k] = *(const float*)(at + k * a.scale * a.scale * s[1]);
        if (!is_finite(ycbcr[k])) *a.non_finite = 1;
    }
#pragma unroll
    for (int c = 0; c < 3; ++c) {
        if (c >= frame.colour.channels) break;
        const float* m = frame.colour.to_pixels[c];
        float value = m[0] * ycbcr[0] + m[1] * ycbcr[1] + m[2] * ycbcr[2] + m[3];
        store<T>(pixel + c * t[3], value / gain, floorf(frame.colour.white / fmaxf(gain, 1)));
    }
}

// One channel of a camera's buffer. Chroma may have one sample for two rows, or two columns.
struct Plane {
    const char* data;
    Stride row, column;
    int row_shift, column_shift;
};

const int RIG_TERMS = 12;

struct DevelopArguments {
    Plane planes[3];
    Strided target;        // T (y, x, channel)
    const float* offsets;  // (2, RIG_TERMS, RIG_TERMS) as in rig.py, or null
    float matrix[3][4], white;
    int height, width, channels, bayer;
};

__device__ inline int reflected(int index, int size) { return min(index < 0 ? -index : index, 2 * size - 2 - index); }

// The three samples at a pixel. A Bayer mosaic gets Malvar, He and Cutler's filters.
template <class T>
__device__ inline void samples_at(const DevelopArguments& a, int y, int x, float* made) {
    if (a.bayer < 0) {
#pragma unroll
        for (int c = 0; c < 3; ++c) {
            const Plane& p = a.planes[c];
            made[c] = load<T>(p.data + (y >> p.row_shift) * p.row + (x >> p.column_shift) * p.column);
        }
        return;
    }
    const Plane& p = a.planes[0];
    auto at = [&](int i, int j) {
        return load<T>(p.data + reflected(y + i, a.height) * p.row + reflected(x + j, a.width) * p.column);
    };
    float own = at(0, 0), corners = at(-1, -1) + at(-1, 1) + at(1, -1) + at(1, 1);
    float beside = at(0, -1) + at(0, 1), above = at(-1, 0) + at(1, 0);
    float far_beside = at(0, -2) + at(0, 2), far_above = at(-2, 0) + at(2, 0);
    float green = (4 * own + 2 * (beside + above) - far_beside - far_above) / 8;
    float across = (5 * own + 4 * beside - corners - far_beside + 0.5f * far_above) / 8;
    float down = (5 * own + 4 * above - corners - far_above + 0.5f * far_beside) / 8;
    float opposite = (6 * own + 2 * corners - 1.5f * (far_beside + far_above)) / 8;
    int site = (y % 2 * 2 + x % 2) ^ a.bayer;  // 0 is red, and 3 is blue
    made[0] = site == 0 ? own : site == 1 ? across : site == 2 ? down : opposite;
    made[1] = site == 1 || site == 2 ? own : green;
    made[2] = site == 3 ? own : site == 2 ? across : site == 1 ? down : opposite;
}

// A Chebyshev series over rows and columns, at a place from -1 to 1.
__device__ inline float series_at(const float* terms, float v, float u) {
    float sum = 0, row = 1, row_before = v;
    for (int i = 0; i < RIG_TERMS; ++i) {
        float column = 1, column_before = u, next;
#pragma unroll
        for (int j = 0; j < RIG_TERMS; ++j) {
            sum += terms[i * RIG_TERMS + j] * row * column;
            next = 2 * u * column - column_before, column_before = column, column = next;
        }
        next = 2 * v * row - row_before, row_before = row, row = next;
    }
    return sum;
}

constexpr int LOBES = 4;

// The kernel of OpenCV's Lanczos filter, up to a constant factor.
__device__ inline float lanczos(float distance) {
    float t = fmaxf(fabsf(distance), 1e-3f) * 3.14159265f;
    return sinf(t) * sinf(t / LOBES) / (t * t);
}

// A camera's buffer to pixels, with its rig's correction.
template <class T>
__global__ void develop(const __grid_constant__ DevelopArguments a) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y;
    if (x >= a.width) return;
    float sum[3] = {0, 0, 0};
    if (a.offsets) {
        float v = 2.0f * y / (a.height - 1) - 1, u = 2.0f * x / (a.width - 1) - 1;
        float column = fminf(fmaxf(x + series_at(a.offsets, v, u), -LOBES), a.width + LOBES);
        float row = fminf(fmaxf(y + series_at(a.offsets + RIG_TERMS * RIG_TERMS, v, u), -LOBES), a.height + LOBES);
        int top = (int)floorf(row) - LOBES + 1, left = (int)floorf(column) - LOBES + 1;
        float across[2 * LOBES], total = 0;
#pragma unroll
        for (int j = 0; j < 2 * LOBES; ++j) across[j] = lanczos(column - (left + j));
#pragma unroll 1
        for (int i = top; i < top + 2 * LOBES; ++i) {
            float down = lanczos(row - i);
#pragma unroll
            for (int j = 0; j < 2 * LOBES; ++j) {
                float tap[3], weight = down * across[j];
                samples_at<T>(a, max(0, min(i, a.height - 1)), max(0, min(left + j, a.width - 1)), tap);
#pragma unroll
                for (int c = 0; c < 3; ++c) sum[c] += weight * tap[c];
                total += weight;
            }
        }
#pragma unroll
        for (int c = 0; c < 3; ++c) sum[c] /= total;
    } else {
        samples_at<T>(a, y, x, sum);
    }
    const Stride* t = a.target.strides;
#pragma unroll
    for (int c = 0; c < 3; ++c) {
        if (c >= a.channels) break;
        const float* m = a.matrix[c];
        store<T>(a.target.data + y * t[0] + x * t[1] + c * t[2], m[0] * sum[0] + m[1] * sum[1] + m[2] * sum[2] + m[3], a.white);
    }
}
