"""Fused tensor-core kernels. Features are float16 and channels-last; sums are float32.

Weights are packed as (inputs, outputs) blocks of WIDTH x WIDTH, zero beyond the C real channels.
"""

import triton
import triton.language as tl


@triton.jit
def _block(weights, index, WIDTH: tl.constexpr):
    lanes = tl.arange(0, WIDTH)
    return tl.load(weights + index * WIDTH * WIDTH + lanes[:, None] * WIDTH + lanes[None, :])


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
    real = (pixel < pixels) & (channel < C)
    at, view = pixel * C + channel, pixels * C
    x0 = tl.load(source + at, real, 0.0)
    x1 = tl.load(source + at + view, real, 0.0)
    x2 = tl.load(source + at + 2 * view, real, 0.0)
    x3 = tl.load(source + at + 3 * view, real, 0.0)
    y0, y1, y2, y3 = x0, x1, x2, x3
    for layer in range(LAYERS):
        slope = tl.load(slopes + layer)
        for made in range(4):  # unrolled, its addresses alone would spill
            index = 4 * layer + made
            total = tl.dot(x0, _block(weights, 4 * index, WIDTH))
            total = tl.dot(x1, _block(weights, 4 * index + 1, WIDTH), total)
            total = tl.dot(x2, _block(weights, 4 * index + 2, WIDTH), total)
            total = tl.dot(x3, _block(weights, 4 * index + 3, WIDTH), total)
            y0, y1, y2, y3 = y1, y2, y3, _leaky(total + _row(biases, index, WIDTH), slope)
            term = tl.dot(y3, _block(fusion, index, WIDTH))
            term += tl.where(layer == 0, _row(fusion_biases, made, WIDTH), 0.0)
            sums = target + at + made * view
            tl.store(sums, term.to(tl.float16) + tl.load(sums, real & (layer > 0), 0.0), real)
        x0, x1, x2, x3 = y0, y1, y2, y3


@triton.jit
def _convolve(
    image, weights, biases, which, y, x, height, width,
    C: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A zero-padded 3x3 at the pixels (y, x), as nine matrix products."""
    channel = tl.arange(0, WIDTH)[None, :]
    total = tl.zeros((BLOCK, WIDTH), tl.float32)
    for tap in range(9):
        row, column = y + (tap // 3 - 1), x + (tap % 3 - 1)
        inside = (row >= 0) & (row < height) & (column >= 0) & (column < width) & (channel < C)
        seen = tl.load(image + (row * width + column) * C + channel, inside, 0.0)
        total = tl.dot(seen, _block(weights, 9 * which + tap, WIDTH), total)
    return total + _row(biases, which, WIDTH)


@triton.jit
def conv_pair(
    source, weights, biases, slope, terms, share, scratch, target, sums,
    height, width, tiles_down, tiles_across, tiles,
    C: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, PROJECTED: tl.constexpr, ADDED: tl.constexpr, POOL: tl.constexpr,
):  # fmt: skip
    """3x3, LeakyRelu, 3x3, plus the terms, and each tile's sum weighted by `share`.

    The first PROJECTED terms each pass through a 1x1, whose matrices follow the 18 taps.
    A program keeps a ROWS x COLUMNS tile of the middle features in its own small scratch, which
    stays in the L2 cache, and makes the result for all of that tile but its rim.
    """
    tl.static_assert(ROWS * COLUMNS % BLOCK == 0)
    own = scratch + tl.program_id(0) * (ROWS * COLUMNS * C)
    channel = tl.arange(0, WIDTH)[None, :]
    tile = tl.program_id(0)
    while tile < tiles:
        image = tile // (tiles_down * tiles_across) * height * width * C
        top = tile // tiles_across % tiles_down * (ROWS - 2) - 1
        left = tile % tiles_across * (COLUMNS - 2) - 1
        for start in range(0, ROWS * COLUMNS, BLOCK):
            place = start + tl.arange(0, BLOCK)[:, None]
            y, x = top + place // COLUMNS, left + place % COLUMNS
            middle = _convolve(
                source + image, weights, biases, 0, y, x, height, width, C, WIDTH, BLOCK
            )
            # The second convolution pads with zeros, not with the first one's bias.
            in_frame = (y >= 0) & (y < height) & (x >= 0) & (x < width)
            tl.store(
                own + place * C + channel,
                _leaky(tl.where(in_frame, middle, 0.0), slope),
                channel < C,
            )
        tl.debug_barrier()
        pooled = tl.zeros((WIDTH,), tl.float32)
        for start in range(COLUMNS, (ROWS - 1) * COLUMNS, BLOCK):
            place = start + tl.arange(0, BLOCK)[:, None]
            row, column = place // COLUMNS, place % COLUMNS
            result = _convolve(own, weights, biases, 1, row, column, ROWS, COLUMNS, C, WIDTH, BLOCK)
            y, x = top + row, left + column
            inner = (
                (row < ROWS - 1)
                & (column > 0)
                & (column < COLUMNS - 1)
                & (y < height)
                & (x < width)
            )
            at, real = image + (y * width + x) * C + channel, inner & (channel < C)
            for term in tl.static_range(PROJECTED):
                seen = tl.load(terms[term] + at, real, 0.0)
                result = tl.dot(seen, _block(weights, 18 + term, WIDTH), result)
            for term in tl.static_range(PROJECTED, PROJECTED + ADDED):
                result += tl.load(terms[term] + at, real, 0.0)
            tl.store(target + at, result.to(tl.float16), real)
            if POOL:
                pooled += tl.sum(
                    tl.where(real, result * tl.load(share + y * width + x, inner, 0.0), 0.0), 0
                )
        if POOL:
            tl.store(sums + tile * WIDTH + tl.arange(0, WIDTH), pooled)
        tl.debug_barrier()
        tile += tl.num_programs(0)
