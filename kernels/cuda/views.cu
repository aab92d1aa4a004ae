// `live`'s views, from the cameras' maps to the caller's pixels.
// A pixel's logic is translated from views.py. This file gives it the names of primitives.py.

#include "pixels.cuh"

struct Axis {
    float last, before_last;
};

struct Surface {
    float disparity, bias, strictness, falloff, blue, red;
};

struct SurfacePair {
    Surface left, right;
};

struct LumaPair {
    float left, right;
};

struct alignas(8) Seeds {
    float high, low;
};

// A surface is stored in two parts, each of which is one aligned load.
struct alignas(16) Traits {
    float disparity, bias, strictness, falloff;
};

struct alignas(8) Chroma {
    float blue, red;
};

// What only the device knows about a frame. It is worked out once, and not by every thread.
struct alignas(16) FrameConstants {
    float aspect, inverse_aspect, near;
    Scale scale;
};

// Each is (camera, row, column). Their indices fit in 32 bits.
struct Maps {
    float* disparity;
    Traits* traits;
    Chroma* chroma;
    Seeds* seeds;
    float* luma;  // at twice the size
    FrameConstants* constants;
    unsigned height, width;
    Axis rows, columns, fine_rows, fine_columns;
};

struct Scene : Maps {
    float aspect, inverse_aspect, near;
};

__device__ __forceinline__ float minimum(float a, float b) { return fminf(a, b); }
__device__ __forceinline__ float maximum(float a, float b) { return fmaxf(a, b); }
__device__ __forceinline__ float saturate(float value) { return __saturatef(value); }
__device__ __forceinline__ unsigned nearest(float place, Axis axis) { return __float2uint_rn(fminf(place, axis.last)); }
__device__ __forceinline__ unsigned to_int(float value) { return (unsigned)value; }
__device__ __forceinline__ float to_float(unsigned index) { return (float)index; }
#define exp(value) power_of_two((value) * 1.44269504f)

__device__ __forceinline__ unsigned index_of(const Maps& maps, unsigned camera, unsigned row, unsigned column) {
    return row * maps.width + column + camera * maps.height * maps.width;
}

__device__ __forceinline__ float read_disparity(const Scene& scene, unsigned camera, unsigned row, unsigned column) {
    return scene.disparity[index_of(scene, camera, row, column)];
}

__device__ __forceinline__ Seeds read_seeds(const Scene& scene, unsigned camera, unsigned row, unsigned column) {
    return scene.seeds[index_of(scene, camera, row, column)];
}

__device__ __forceinline__ Surface joined(Traits traits, Chroma chroma) {
    return {traits.disparity, traits.bias, traits.strictness, traits.falloff, chroma.blue, chroma.red};
}

__device__ __forceinline__ SurfacePair read_surface(const Scene& scene, unsigned camera, unsigned row, unsigned column) {
    unsigned index = index_of(scene, camera, row, column);
    const Traits* traits = scene.traits + index;
    const Chroma* chroma = scene.chroma + index;
    return {joined(traits[0], chroma[0]), joined(traits[1], chroma[1])};
}

__device__ __forceinline__ LumaPair read_luma(const Scene& scene, unsigned camera, unsigned row, unsigned column) {
    const float* luma = scene.luma + (row * (2 * scene.width) + column + camera * 4 * scene.height * scene.width);
    return {luma[0], luma[1]};
}

#include "lfrt/kernels/views.py"

const int CAMERAS = 4;

struct PackArguments {
    Frame<CAMERAS> frame;
    Maps maps;
    Strided surface, seeds, luma;  // float (camera, plane, y, x), as the network made them
    const float *unit, *near;
};

// Once a frame, it lays the network's planes out as the views read them.
__global__ void pack_maps(const __grid_constant__ PackArguments a) {
    unsigned x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y, camera = blockIdx.z;
    const Maps& maps = a.maps;
    if (x >= maps.width) return;
    auto at = [&](const Strided& planes, int plane) {
        const Stride* s = planes.strides;
        return *(const float*)(planes.data + camera * s[0] + plane * s[1] + y * s[2] + x * s[3]);
    };
    unsigned index = index_of(maps, camera, y, x);
    Traits traits = {at(a.surface, 0), at(a.surface, 1), at(a.surface, 2), at(a.surface, 3)};
    maps.disparity[index] = traits.disparity;
    maps.traits[index] = traits;
    maps.chroma[index] = {at(a.surface, 4), at(a.surface, 5)};
    maps.seeds[index] = {at(a.seeds, 0), at(a.seeds, 1)};
    LumaPair* luma = (LumaPair*)maps.luma + (2 * index - x);
    luma[0] = {at(a.luma, 0), at(a.luma, 1)};
    luma[maps.width] = {at(a.luma, 2), at(a.luma, 3)};
    if (index > 0) return;
    float aspect = aspect_of(a.unit[0], a.unit[1], maps.rows, maps.columns);
    *maps.constants = {aspect, 1 / aspect, *a.near, scale_of(a.frame)};
}

const int BLOCK_COLUMNS = 32, BLOCK_ROWS = 8;

template <int Views>
struct DrawArguments {
    Maps maps;
    ColourTransform colour;
    Strided picture;    // T (view, y, x, channel)
    Strided disparity;  // float (view, y, x), or null
    int* non_finite;
    unsigned top, left, rows, columns;
    float disparity_scale;
    Aims aims[Views];  // they travel with the launch, so moving views upload nothing
};

__device__ __forceinline__ Scene scene_of(const Maps& maps) {
    const FrameConstants& constants = *maps.constants;
    return {maps, constants.aspect, constants.inverse_aspect, constants.near};
}

template <class T, int Views>
__device__ __forceinline__ void write_pixel(const DrawArguments<Views>& a, const Blend& pixel, unsigned view, unsigned y, unsigned x) {
    const Stride *p = a.picture.strides, *d = a.disparity.strides;
    float ycbcr[3] = {pixel.luma, pixel.blue, pixel.red};
    store_pixel<T>(a.picture.data + view * p[0] + y * p[1] + x * p[2], p[3], a.colour, ycbcr, a.maps.constants->scale);
    if (a.disparity.data)
        *(float*)(a.disparity.data + view * d[0] + y * d[1] + x * d[2]) = pixel.disparity * a.disparity_scale;
    if (!is_finite(pixel.luma)) *a.non_finite = 1;
}

// Blocks that follow each other make the same pixels of other views, and so share their reads.
template <class T, int Views>
__global__ void __launch_bounds__(BLOCK_COLUMNS* BLOCK_ROWS, 4) draw_views(const __grid_constant__ DrawArguments<Views> a) {
    unsigned view = blockIdx.x;
    unsigned x = blockIdx.y * BLOCK_COLUMNS + threadIdx.x % BLOCK_COLUMNS;
    unsigned y = blockIdx.z * BLOCK_ROWS + threadIdx.x / BLOCK_COLUMNS;
    if (y >= a.rows || x >= a.columns || a.aims[view].top_left.nearness == 0) return;
    write_pixel<T>(a, view_pixel(scene_of(a.maps), a.aims[view], a.top + y, a.left + x), view, y, x);
}
