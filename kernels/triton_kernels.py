"""Fused tensor-core kernels. Features are float16 and channels-last; sums are float32.

Weights are packed as (inputs, outputs) blocks with sides of a power of two, which are zero beyond
the real channels.
"""

import triton
import triton.language as tl


@triton.jit
def _matrix(weights, index, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    places = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return tl.load(weights + index * ROWS * COLUMNS + places)


@triton.jit
def _block(weights, index, WIDTH: tl.constexpr):
    return _matrix(weights, index, WIDTH, WIDTH)


@triton.jit
def _row(vectors, index, WIDTH: tl.constexpr):
    return tl.load(vectors + index * WIDTH + tl.arange(0, WIDTH))[None, :]


@triton.jit
def _leaky(x, slope):
    return tl.where(x < 0, x * slope, x).to(tl.float16)


@triton.jit
def view_chain(
    source, weights, biases, slopes, fusion, fusion_biases, target, pixels,
    LAYERS: tl.constexpr, C: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Four views through LAYERS products across views, each adding its term of the 1x1 fusion.

    A block of pixels stays in registers from the first layer to the last. Its running sums would
    not fit beside it, so they are float16 in `target`, as in the plain graph, and stay in L2.
    """
    pixel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    channel = tl.arange(0, WIDTH)[None, :]
    is_real = (pixel < pixels) & (channel < C)
    at, view = pixel * C + channel, pixels * C
    x0 = tl.load(source + at, is_real, 0.0)
    x1 = tl.load(source + at + view, is_real, 0.0)
    x2 = tl.load(source + at + 2 * view, is_real, 0.0)
    x3 = tl.load(source + at + 3 * view, is_real, 0.0)
    y0, y1, y2, y3 = x0, x1, x2, x3
    for layer in range(LAYERS):
        slope = tl.load(slopes + layer)
        for camera in range(4):  # unrolled, its addresses alone would spill
            index = 4 * layer + camera
            total = tl.dot(x0, _block(weights, 4 * index, WIDTH))
            total = tl.dot(x1, _block(weights, 4 * index + 1, WIDTH), total)
            total = tl.dot(x2, _block(weights, 4 * index + 2, WIDTH), total)
            total = tl.dot(x3, _block(weights, 4 * index + 3, WIDTH), total)
            y0, y1, y2, y3 = y1, y2, y3, _leaky(total + _row(biases, index, WIDTH), slope)
            term = tl.dot(y3, _block(fusion, index, WIDTH))
            term += tl.where(layer == 0, _row(fusion_biases, camera, WIDTH), 0.0)
            sums = target + at + camera * view
            tl.store(sums, term.to(tl.float16) + tl.load(sums, is_real & (layer > 0), 0.0), is_real)
        x0, x1, x2, x3 = y0, y1, y2, y3


@triton.jit
def _three_taps(left, centre, right, taps, total):
    return tl.dot(right, taps[2], tl.dot(centre, taps[1], tl.dot(left, taps[0], total)))


@triton.jit
def _row_of_taps(taps, row, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return (
        _matrix(taps, 3 * row, ROWS, COLUMNS),
        _matrix(taps, 3 * row + 1, ROWS, COLUMNS),
        _matrix(taps, 3 * row + 2, ROWS, COLUMNS),
    )


@triton.jit(do_not_specialize=["dilation", "height", "width", "rows", "down", "across"])
def conv3x3(
    source, taps, projections, biases, terms, share, target, sums,
    slope, dilation, height, width, rows, down, across,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, IN_WIDTH: tl.constexpr, OUT_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr, PROJECTED: tl.constexpr, ADDED: tl.constexpr, POOL: tl.constexpr,
):  # fmt: skip
    """A zero-padded 3x3 and a LeakyRelu, plus the terms, and each strip's sum weighted by `share`.

    The first PROJECTED terms each pass through a 1x1. A program walks down a strip that is BLOCK
    pixels wide. The weights stay in shared memory, and each row that it loads adds to the three
    results that need it. So a pixel passes through L2 three times, and not nine.
    """
    strip = tl.program_id(0)
    image = strip // (down * across) * height
    band = strip // across % down
    top = band // dilation * (rows * dilation) + band % dilation
    x = strip % across * BLOCK + tl.arange(0, BLOCK)[:, None]
    in_channel = tl.arange(0, IN_WIDTH)[None, :]
    out_channel = tl.arange(0, OUT_WIDTH)[None, :]
    upper_taps = _row_of_taps(taps, 0, IN_WIDTH, OUT_WIDTH)
    middle_taps = _row_of_taps(taps, 1, IN_WIDTH, OUT_WIDTH)
    lower_taps = _row_of_taps(taps, 2, IN_WIDTH, OUT_WIDTH)
    bias = _row(biases, 0, OUT_WIDTH)
    sum_bias = _row(biases, 1, OUT_WIDTH)

    above = tl.zeros((BLOCK, OUT_WIDTH), tl.float32)
    level = tl.zeros((BLOCK, OUT_WIDTH), tl.float32)
    pooled = tl.zeros((BLOCK, OUT_WIDTH), tl.float32)
    for step in range(rows + 2):
        y = top + (step - 1) * dilation
        pixels = source + (((image + y) * width + x) * INPUTS + in_channel)
        end = tl.where(y < 0, 0, tl.where(y < height, width, 0))  # a row of padding has no pixels
        is_channel = in_channel < INPUTS
        shift = dilation * INPUTS
        left = tl.load(pixels - shift, is_channel & (x >= dilation) & (x < end), 0.0)
        centre = tl.load(pixels, is_channel & (x < end), 0.0)
        right = tl.load(pixels + shift, is_channel & (x + dilation < end), 0.0)

        y -= dilation  # of the row that this step finishes
        is_pixel = x < tl.where(y < top, 0, tl.where(y < height, width, 0))
        is_real = is_pixel & (out_channel < OUTPUTS)
        at = ((image + y) * width + x) * OUTPUTS + out_channel
        if ADDED:  # asked for early, so that it arrives while the products run
            residual = tl.load(terms[PROJECTED] + at, is_real, 0.0)
        # `level` moves on by an addition. As one product's result and the next one's start, it
        # would make ptxas wait after every tensor-core instruction.
        result = _three_taps(left, centre, right, lower_taps, above)
        above = _three_taps(left, centre, right, middle_taps, None) + level
        level = _three_taps(left, centre, right, upper_taps, tl.broadcast_to(bias, level.shape))

        result = tl.where(result < 0, result * slope, result)
        if ADDED:
            result += residual
        if PROJECTED:
            result += sum_bias
        for term in tl.static_range(PROJECTED):
            seen = tl.load(terms[term] + at, is_real, 0.0)
            result = tl.dot(seen, _block(projections, term, OUT_WIDTH), result)
        for term in tl.static_range(PROJECTED + 1, PROJECTED + ADDED):
            result += tl.load(terms[term] + at, is_real, 0.0)
        tl.store(target + at, result.to(tl.float16), is_real)
        if POOL:
            pooled += tl.where(is_real, result * tl.load(share + y * width + x, is_pixel, 0.0), 0.0)
    if POOL:
        tl.store(sums + strip * OUT_WIDTH + tl.arange(0, OUT_WIDTH), tl.sum(pooled, 0))
