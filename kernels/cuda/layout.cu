// Strided copies and pixel shuffles. Strides are in bytes.
// A block works on one row: blockIdx.x names the row and blockIdx.y a stretch of it.

typedef long long Stride;

// Aligned, so that an assignment becomes the widest loads and stores.
template <class T, int Count, int Alignment>
struct alignas(Alignment) Pack {
    T items[Count];
};

struct Strided {
    char* data;
    Stride strides[4];
};

struct CopyArguments {
    Strided source, target;
    int shape[4];
    float value;
};

__device__ inline int position_in_row() { return blockIdx.y * blockDim.x + threadIdx.x; }

template <class T>
__device__ inline T& element(const Strided& array, const int* shape, int x) {
    unsigned row = blockIdx.x, plane = row / shape[2];
    return *(T*)(array.data + plane / shape[1] * array.strides[0] +
                 plane % shape[1] * array.strides[1] + row % shape[2] * array.strides[2] +
                 x * array.strides[3]);
}

template <class T, int Count>
__global__ void copy(const CopyArguments a) {
    typedef Pack<T, Count, Count * sizeof(T)> Unit;
    int x = position_in_row();
    if (x < a.shape[3]) element<Unit>(a.target, a.shape, x) = element<Unit>(a.source, a.shape, x);
}

template <class T>
__global__ void add(const CopyArguments a) {
    int x = position_in_row();
    if (x < a.shape[3]) element<T>(a.target, a.shape, x) += element<T>(a.source, a.shape, x);
}

template <class T>
__global__ void fill(const CopyArguments a) {
    int x = position_in_row();
    if (x < a.shape[3]) element<T>(a.target, a.shape, x) = a.value;
}

// Planes (N, U, V, H, W, C) against a macro-pixel image (N, H, U, W, V, C). Rows are dense.
struct ShuffleArguments {
    Strided planes;  // strides of N, U, V, H
    Strided image;   // strides of N, U, (unused), H
    int rows, views_down, runs;
};

// A thread moves a run of `Run` pixels of all V planes, and transposes them in registers.
template <class T, int V, int C, int Run, bool ToImage>
__global__ void shuffle(const ShuffleArguments a) {
    int run = position_in_row();
    if (run >= a.runs) return;
    unsigned u = blockIdx.x % a.views_down, line = blockIdx.x / a.views_down;
    unsigned y = line % a.rows, n = line / a.rows;
    const Stride *p = a.planes.strides, *i = a.image.strides;

    typedef Pack<T, Run * C, Run * sizeof(T)> Separate;
    typedef Pack<T, Run * V * C, Run * sizeof(T)> Interleaved;
    char* first_plane = a.planes.data + n * p[0] + u * p[1] + y * p[3];
    Interleaved* image = (Interleaved*)(a.image.data + n * i[0] + u * i[1] + y * i[3]) + run;
    Interleaved interleaved;
    if (!ToImage) interleaved = *image;
#pragma unroll
    for (int v = 0; v < V; ++v) {
        Separate* plane = (Separate*)(first_plane + v * p[2]) + run;
        Separate separate;
        if (ToImage) separate = *plane;
#pragma unroll
        for (int item = 0; item < Run * C; ++item) {
            T& twin = interleaved.items[(item / C * V + v) * C + item % C];
            if (ToImage) twin = separate.items[item];
            else separate.items[item] = twin;
        }
        if (!ToImage) *plane = separate;
    }
    if (ToImage) *image = interleaved;
}
