// Enough of CUDA for g++ to run the shipped kernels, one thread after another.
#include <math.h>
#include <string.h>

#define __global__
#define __device__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(threads, blocks)
#define __sinf sinf
#define __logf logf
#define __powf powf

struct Index {
    unsigned x, y, z;
};
static thread_local Index threadIdx, blockIdx, blockDim;

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }

inline int __float_as_int(float value) {
    int bits;
    memcpy(&bits, &value, 4);
    return bits;
}
inline float __int_as_float(int bits) {
    float value;
    memcpy(&value, &bits, 4);
    return value;
}
inline void atomicAdd(int* at, int value) { *at += value; }
inline void atomicMax(int* at, int value) { *at = max(*at, value); }

inline float __saturatef(float value) { return fminf(fmaxf(value, 0), 1); }
inline unsigned __float2uint_rn(float value) { return rintf(fmaxf(value, 0)); }
inline float reciprocal(float value) { return 1 / value; }
inline float power_of_two(float value) { return exp2f(value); }

inline float widen(unsigned short bits) {
    _Float16 value;
    memcpy(&value, &bits, 2);
    return value;
}
inline unsigned short narrow(float wide) {
    _Float16 value = wide;
    unsigned short bits;
    memcpy(&bits, &value, 2);
    return bits;
}

// With no arguments, it only says how large they are.
template <class Arguments>
int run_grid(void (*kernel)(Arguments), const unsigned* grid, unsigned block, const void* bytes) {
    Arguments arguments;
    if (!bytes) return sizeof arguments;
    memcpy(&arguments, bytes, sizeof arguments);
    blockDim = {block, 1, 1};
    for (blockIdx.z = 0; blockIdx.z < grid[2]; ++blockIdx.z)
        for (blockIdx.y = 0; blockIdx.y < grid[1]; ++blockIdx.y)
            for (blockIdx.x = 0; blockIdx.x < grid[0]; ++blockIdx.x)
                for (threadIdx.x = 0; threadIdx.x < block; ++threadIdx.x) kernel(arguments);
    return sizeof arguments;
}
