// Stored pixels and their colour, for every kernel that reads or writes them. Strides are in bytes.

typedef long long Stride;

struct Half {
    unsigned short bits;
};

#ifdef __CUDACC__  // single instructions, which spare every install the CUDA headers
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
__device__ inline float reciprocal(float value) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}
__device__ inline float power_of_two(float value) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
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
template <>  // it saturates too, and a NaN stays one
__device__ inline void store<Half>(char* at, float value, float) {
    ((Half*)at)->bits = narrow(fabsf(value) > 65504 ? copysignf(65504, value) : value);
}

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
struct ColourTransform {
    float to_planes[3][4], to_pixels[3][4];
    int channels;
    float white, fixed_limit;
};

// As in pixels.py.
struct Scale {
    float gain, limit, knee;
};

template <int Cameras>
struct Frame {
    Camera cameras[Cameras];
    ColourTransform colour;
    int height, width;
    int top, left;       // of the planes' first pixel
    const Scale* scale;  // or null, for the fixed one
};

template <int Cameras>
__device__ inline Scale scale_of(const Frame<Cameras>& frame) {
    return frame.scale ? *frame.scale : Scale{1, frame.colour.fixed_limit, __int_as_float(0x7f800000)};
}

// A stored value as the network gets it.
__device__ inline float exposed(float value, const Scale& scale, float white) {
    value *= scale.gain;
    return value > scale.knee ? scale.knee + white * __logf(1 + (value - scale.knee) * reciprocal(white)) : value;
}

// One pixel of a result, from the network's YCbCr. `step` is the stride of its channels.
template <class T>
__device__ inline void store_pixel(char* pixel, Stride step, const ColourTransform& colour, const float* ycbcr,
                                   const Scale& scale) {
    float dimming = reciprocal(scale.gain), twos = 1.44269504f * reciprocal(colour.white);
#pragma unroll
    for (int c = 0; c < 3; ++c) {
        if (c >= colour.channels) break;
        const float* m = colour.to_pixels[c];
        float value = m[0] * ycbcr[0] + m[1] * ycbcr[1] + m[2] * ycbcr[2] + m[3];
        if (value > scale.knee) value = scale.knee + colour.white * (power_of_two((value - scale.knee) * twos) - 1);
        value *= dimming;
        store<T>(pixel + c * step, value > scale.limit ? scale.limit : value, scale.limit);
    }
}
