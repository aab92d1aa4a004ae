// A large frame's views, from their sketches and the cameras' detail. A pixel's logic is translated
// from detail.py. This file gives it the names of primitives.py.

#include "views.cu"

struct Colour {
    float first, second, third;
};

struct Image {
    Camera pixels;  // a grey one has no stride between its channels
    Axis rows, columns;
};

__device__ __forceinline__ const char* address_in(const Image& image, unsigned row, unsigned column) {
    return image.pixels.data + row * image.pixels.row + column * image.pixels.column;
}

__device__ __forceinline__ float read_value(const Image& image, unsigned row, unsigned column) {
    return load<float>(address_in(image, row, column));
}

// The translated functions are its members, so that they read pixels of the type T.
template <class T>
struct Detailer {
    __device__ __forceinline__ Colour read_colour(const Image& image, unsigned row, unsigned column) {
        const char* at = address_in(image, row, column);
        return {load<T>(at), load<T>(at + image.pixels.channel), load<T>(at + 2 * image.pixels.channel)};
    }

#include "lfrt/kernels/detail.py"
};

template <int Views>
struct DetailArguments {
    Frame<CAMERAS> frame;  // for its colour and its scale
    Image full[CAMERAS], shrunk[CAMERAS];
    Image sketch, sketch_disparity;  // of the first view
    Stride sketch_step, sketch_disparity_step;  // to the next view's
    Strided picture;    // T (view, y, x, channel)
    Strided disparity;  // float (view, y, x), or null
    const float* unit;
    Axis unit_rows, unit_columns;
    unsigned top, left, columns;
    float sketch_top, sketch_left, zoom, disparity_scale;
    Aims aims[Views];
};

template <class T, int Views>
__global__ void add_detail(const __grid_constant__ DetailArguments<Views> a) {
    unsigned x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y, view = blockIdx.z;
    if (x >= a.columns || a.aims[view].top_left.nearness == 0) return;
    float aspect = aspect_of(a.unit[0], a.unit[1], a.unit_rows, a.unit_columns);
    typename Detailer<T>::Sketch sketch = {a.sketch, a.sketch_disparity, a.sketch_top, a.sketch_left, a.zoom, aspect};
    sketch.picture.pixels.data += view * a.sketch_step;
    sketch.disparity.pixels.data += view * a.sketch_disparity_step;
    typename Detailer<T>::Sources sources = {
        {a.full[0], a.shrunk[0]}, {a.full[1], a.shrunk[1]}, {a.full[2], a.shrunk[2]}, {a.full[3], a.shrunk[3]}};
    auto spot = Detailer<T>().detailed_pixel(sources, a.aims[view], sketch, a.top + y, a.left + x);

    const Stride *p = a.picture.strides, *d = a.disparity.strides;
    float values[3] = {spot.colour.first, spot.colour.second, spot.colour.third};
    char* pixel = a.picture.data + view * p[0] + y * p[1] + x * p[2];
#pragma unroll
    for (int c = 0; c < 3; ++c)
        if (c < a.frame.colour.channels) store<T>(pixel + c * p[3], values[c], scale_of(a.frame).limit);
    if (a.disparity.data)
        *(float*)(a.disparity.data + view * d[0] + y * d[1] + x * d[2]) = spot.disparity * a.disparity_scale;
}
