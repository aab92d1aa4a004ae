// `pair`'s views. Three launches make a few of them: one carries each camera's heights to the
// views, one fills the holes, and one blends. That last one's logic is translated from pair_views.py.

#include "views.cu"
#include "lfrt/kernels/pair_views.py"

const int PAIR = 2;

template <int Views>
struct PairArguments {
    DrawArguments<Views> draw;  // only each view's first two aims are used
    // Both are (view, camera, row of the box, column of the frame).
    int* landed;  // as integers that are in the heights' order
    float* fronts;
    float nothing;
    int back_reach, widest_hole;
};

// It is its own inverse.
__device__ __forceinline__ int in_order(int bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; }

template <int Views>
__device__ __forceinline__ size_t row_start(const PairArguments<Views>& a, unsigned view, unsigned camera, unsigned y) {
    return ((size_t)(view * PAIR + camera) * a.draw.rows + y) * a.draw.maps.width;
}

template <int Views>
__global__ void carry_heights(const __grid_constant__ PairArguments<Views> a) {
    unsigned x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y, view = blockIdx.z / PAIR, camera = blockIdx.z % PAIR;
    const Maps& maps = a.draw.maps;
    if (x >= maps.width) return;
    float near = maps.constants->near;
    Seeds seeds = maps.seeds[index_of(maps, camera, a.draw.top + y, x)];
    float disparity = near > 0 ? seeds.high : seeds.low;
    const Aims& aims = a.draw.aims[view];
    float place = x + disparity * (camera ? aims.top_right.right : aims.top_left.right);
    int first = floorf(clamp(place, -2, maps.width));
    for (int column = max(first, 0); column < min(first + 2, (int)maps.width); ++column)
        atomicMax(a.landed + row_start(a, view, camera, y) + column, in_order(__float_as_int(disparity * near)));
}

template <int Views>
__global__ void fill_holes(const __grid_constant__ PairArguments<Views> a) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, width = a.draw.maps.width;
    unsigned y = blockIdx.y, view = blockIdx.z;
    if (x >= width) return;
    auto own = [&](unsigned camera, int column) {
        return __int_as_float(in_order(a.landed[row_start(a, view, camera, y) + column]));
    };
    auto end_toward = [&](int step) {
        for (int column = x; column >= 0 && column < width && step * (column - x) <= a.widest_hole; column += step) {
            float either = fmaxf(own(0, column), own(1, column));
            if (either > a.nothing) return either;
        }
        return -a.nothing;
    };
    float farther = fminf(end_toward(-1), end_toward(1));
    float shared = farther < -a.nothing ? farther : 0;
    for (unsigned camera = 0; camera < PAIR; ++camera)
        a.fronts[row_start(a, view, camera, y) + x] = own(camera, x) > a.nothing ? own(camera, x) : shared;
}

template <class T, int Views>
__global__ void draw_pair(const __grid_constant__ PairArguments<Views> a) {
    unsigned x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y, view = blockIdx.z;
    const DrawArguments<Views>& draw = a.draw;
    const Aims& aims = draw.aims[view];
    if (x >= draw.columns || aims.top_left.nearness == 0) return;
    int column = draw.left + x;
    auto heights_of = [&](unsigned camera) {
        const float* row = a.fronts + row_start(a, view, camera, y);
        Heights heights = {row[column], row[column]};
        int last = min(column + a.back_reach, (int)draw.maps.width - 1);
        for (int other = max(column - a.back_reach, 0); other <= last; ++other) heights.back = fminf(heights.back, row[other]);
        return heights;
    };
    Blend pixel = pair_pixel(scene_of(draw.maps), draw.top + y, column, heights_of(0), heights_of(1), aims.top_left, aims.top_right);
    write_pixel<T>(draw, pixel, view, y, x);
}
