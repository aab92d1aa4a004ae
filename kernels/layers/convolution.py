"""Convolutions on a CPU, by Winograd's algorithms or directly, on one matrix kernel.

Every thread calls a kernel with a `seat` of its own, by which they share the work. `lengths`
says how many channels of each of the source's blocks take part.
"""

from numba.extending import register_jitable
from numpy import float32

from lfrt.kernels.cpu_compiler import INLINED, cpu_kernel
from lfrt.kernels.layers import simd, tile_operations
from lfrt.kernels.layers.jobs import PADDING, PRODUCT_ROWS, VECTOR_BYTES, Outlet, Runs
from lfrt.kernels.layers.sharing import take_task
from lfrt.kernels.layers.simd import PRODUCT_VECTORS
from lfrt.kernels.layers.winograd import MAX_POINTS
from lfrt.kernels.layers.words import round_to_shorts

TILE_BYTES = MAX_POINTS**2 * VECTOR_BYTES
UNITS_BYTES = 4 * VECTOR_BYTES  # a float for each of the tiles that a thread takes at once


@register_jitable(**INLINED)
def point_stride(tiles, row_bytes):
    """A spare vector takes what a partial block spills. An odd count spreads points over the
    cache."""
    return (tiles * row_bytes // VECTOR_BYTES + 2 | 1) * VECTOR_BYTES


@register_jitable(**INLINED)
def _row_of(table, index):
    """The address of that row. A table of one row serves every index."""
    return simd.address_of(table) + index * table.strides[0] * (len(table) > 1)


@register_jitable(**INLINED)
def block_address(planes, image, block):
    return planes.images[image] + simd.load_address(_row_of(planes.blocks, image) + 8 * block)


@register_jitable(**INLINED)
def _place_of(tile, planes):
    line, column = divmod(tile, len(planes.columns))
    image, row = divmod(line, len(planes.rows))
    return image, row, column


@register_jitable(**INLINED)
def _next_place(image, row, column, planes):
    if column + 1 < len(planes.columns):
        return image, row, column + 1
    if row + 1 < len(planes.rows):
        return image, row + 1, 0
    return image + 1, 0, 0


@register_jitable(**INLINED)
def _read_tile(source, lengths, layer, image, row, column, points, stride, tile):
    """One row of the matrix product for each point, `stride` apart."""
    down, across = layer.down, layer.across
    for part_down in range(down.parts):
        rows = _row_of(source.rows, row) + 8 * part_down * down.points
        for part_across in range(across.parts):
            columns = _row_of(source.columns, column) + 8 * part_across * across.points
            for block in range(len(lengths)):
                start = block_address(source, image, block)
                tile_operations.read_rows(across.algorithm, down.points, start, rows, columns, tile)
                tile_operations.spread_to_points(
                    down.algorithm, across.points, tile, points, stride
                )
                points += 4 * lengths[block]


@register_jitable(**INLINED)
def multiply_by_panels(word, pixels, rows, depth, panels, scales, blocks, products):
    """(`rows`, `depth`) words, times weights for that many blocks of outputs."""
    product_bytes = blocks * VECTOR_BYTES
    for block in range(0, blocks, PRODUCT_VECTORS):
        vectors = min(PRODUCT_VECTORS, blocks - block)
        skipped = block * VECTOR_BYTES
        panel = panels + skipped * depth
        for row in range(0, rows, PRODUCT_ROWS):
            words = pixels + 4 * row * depth
            sums = products + row * product_bytes + skipped
            tile_operations.multiply_points(
                word, vectors, words, depth, panel, scales + skipped, sums, product_bytes
            )


@register_jitable(**INLINED)
def _multiply(layer, point, tiles, blocks, pixels, products):
    """One point's products."""
    skipped = point * blocks * VECTOR_BYTES
    panels = layer.weights + skipped * layer.depth
    scales = layer.point_scales + skipped
    multiply_by_panels(layer.word, pixels, tiles, layer.depth, panels, scales, blocks, products)


@register_jitable(**INLINED)
def _tile_outlet(planes, image, block, row, column):
    start = block_address(planes, image, block)
    return Outlet(start, _row_of(planes.rows, row), _row_of(planes.columns, column))


@register_jitable(**INLINED)
def _write_tile(target, residual, layer, image, row, column, products, stride, tile, unit):
    down, across = layer.down, layer.across
    for block in range(target.blocks.shape[1]):
        points = products + block * VECTOR_BYTES
        tile_operations.gather_from_points(down.algorithm, across.points, points, stride, tile)
        tile_operations.write_rows(
            across.algorithm,
            down.results,
            tile,
            unit,
            block,
            layer.finish,
            layer.ending,
            _tile_outlet(target, image, block, row, column),
            _tile_outlet(residual, image, block, row, column),
        )


@register_jitable(**INLINED)
def _prefetch(planes, place, block, skipped):
    """One block of a tile, but for its first few columns."""
    outlet = _tile_outlet(planes, place[0], block, place[1], place[2])
    for y in range(planes.rows.shape[1]):
        line = outlet.start + simd.load_address(outlet.outer + 8 * y)
        for x in range(skipped, planes.columns.shape[1]):
            simd.prefetch(line + simd.load_address(outlet.inner + 8 * x))


@register_jitable(**INLINED)
def _multiply_and_prefetch(source, target, residual, layer, tasks, pixels, products):
    """While the products keep the core busy, it fetches a little after each point: the memory of
    this task's results, and the next one's pixels. `tasks` has each one's first tile and count."""
    (first, tiles), (following, next_tiles) = tasks
    points = layer.down.points * layer.across.points
    inputs, outputs = source.blocks.shape[1], target.blocks.shape[1]
    pixel_stride, product_stride = _strides(layer, outputs)
    shared_columns = layer.across.points - layer.across.results  # with the tile before
    read, written = _place_of(following, target), _place_of(first, target)
    read_block = written_block = reads_due = writes_due = 0
    for point in range(points):
        sums = products + point * product_stride
        _multiply(layer, point, tiles, outputs, pixels + point * pixel_stride, sums)
        reads_due += next_tiles * inputs
        while reads_due >= points:
            reads_due -= points
            _prefetch(source, read, read_block, shared_columns)
            read, read_block = _next_block(read, read_block, inputs, target)
        writes_due += tiles * outputs
        while writes_due >= points:
            writes_due -= points
            _prefetch(target, written, written_block, 0)
            if residual.blocks[0, 0] >= 0:
                _prefetch(residual, written, written_block, 0)
            written, written_block = _next_block(written, written_block, outputs, target)


@register_jitable(**INLINED)
def _next_block(place, block, blocks, planes):
    if block + 1 < blocks:
        return place, block + 1
    return _next_place(place[0], place[1], place[2], planes), 0


@register_jitable(**INLINED)
def _strides(layer, blocks):
    """From one point to the next, of the transformed pixels and of their products."""
    tiles = layer.tiles_at_once
    return point_stride(tiles, 4 * layer.depth), point_stride(tiles, blocks * VECTOR_BYTES)


@cpu_kernel
def convolve_by_tiles(source, lengths, target, residual, layer, scratch, seat):
    """A thread takes a few tiles through all three steps, so that they never leave its cache: it
    transforms their pixels, multiplies those by the weights, and transforms the products back."""
    total = len(target.images) * len(target.rows) * len(target.columns)
    blocks = target.blocks.shape[1]
    points = layer.down.points * layer.across.points
    pixel_bytes = 4 * layer.depth
    product_bytes = blocks * VECTOR_BYTES
    pixel_stride, product_stride = _strides(layer, blocks)
    units = scratch + TILE_BYTES
    pixels = units + UNITS_BYTES
    products = pixels + points * pixel_stride
    # A tile that is to become shorts is first read to where its products will be.
    is_rounded = layer.largest_short > 0
    float_stride = point_stride(1, 2 * pixel_bytes) if is_rounded else pixel_stride
    task_count = -(-total // layer.tiles_at_once)
    task = take_task(seat, task_count)
    while task * layer.tiles_at_once < total:
        first = task * layer.tiles_at_once
        task = take_task(seat, task_count)
        following = task * layer.tiles_at_once
        tiles = min(layer.tiles_at_once, total - first)
        next_tiles = min(layer.tiles_at_once, total - following)

        image, row, column = _place_of(first, target)
        for tile in range(tiles):
            into = pixels + tile * pixel_bytes
            floats = products if is_rounded else into
            _read_tile(source, lengths, layer, image, row, column, floats, float_stride, scratch)
            unit = float32(1)
            if is_rounded:
                vectors = 2 * pixel_bytes // VECTOR_BYTES
                unit = round_to_shorts(
                    points,
                    vectors,
                    floats,
                    float_stride,
                    layer.point_gains,
                    layer.largest_short,
                    into,
                    pixel_stride,
                )
            simd.store_one(units + 4 * tile, unit)
            image, row, column = _next_place(image, row, column, target)

        tasks = (first, tiles), (following, next_tiles)
        _multiply_and_prefetch(source, target, residual, layer, tasks, pixels, products)

        image, row, column = _place_of(first, target)
        for tile in range(tiles):
            sums = products + tile * product_bytes
            unit = simd.load_one(units + 4 * tile)
            _write_tile(
                target, residual, layer, image, row, column, sums, product_stride, scratch, unit
            )
            image, row, column = _next_place(image, row, column, target)


@register_jitable(**INLINED)
def _row_offset(planes, image, row, tap):
    return planes.images[image] + planes.rows[row, tap]


@register_jitable(**INLINED)
def _column_offset(planes, column, tap):
    """Numba's own indexing would test each index for being negative."""
    return simd.load_address(
        simd.address_of(planes.columns) + column * planes.columns.strides[0] + 8 * tap
    )


@register_jitable(**INLINED)
def _list_offsets(planes, down, across, first, count, table, stride):
    """Of one tap, for `count` pixels. Each PRODUCT_ROWS of them fill a line, `stride` apart."""
    image, row, column = _place_of(first, planes)
    start = _row_offset(planes, image, row, down)
    for group in range(0, count, PRODUCT_ROWS):
        if column + PRODUCT_ROWS <= len(planes.columns) and group + PRODUCT_ROWS <= count:
            for index in range(PRODUCT_ROWS):
                simd.store_address(
                    table + 8 * index, start + _column_offset(planes, column + index, across)
                )
            column += PRODUCT_ROWS
        else:
            for index in range(PRODUCT_ROWS):
                offset = PADDING
                if group + index < count:
                    if column == len(planes.columns):
                        image, row, column = _next_place(image, row, column, planes)
                        start = _row_offset(planes, image, row, down)
                    offset = start + _column_offset(planes, column, across)
                    column += 1
                simd.store_address(table + 8 * index, offset)
        table += stride


@register_jitable(**INLINED)
def _list_pixels(source, target, residual, layer, first, count, table):
    line = 8 * PRODUCT_ROWS
    taps = layer.down.parts * layer.across.parts
    for kind in range(2 + taps):
        planes = target if kind == 0 else residual if kind == 1 else source
        down, across = divmod(max(0, kind - 2), layer.across.parts)
        _list_offsets(planes, down, across, first, count, table + kind * line, (2 + taps) * line)


@cpu_kernel
def convolve_directly(source, lengths, target, residual, layer, scratch, seat):
    """The matrix kernel reads the pixels where they lie, through a table of their offsets.

    For each PRODUCT_ROWS pixels, that has a line for the target, the residual and each tap.
    """
    pixels = len(target.rows) * len(target.columns)
    # One product takes one table of blocks, so it stays within an image if their tables differ.
    differ = len(source.blocks) > 1 or len(target.blocks) > 1 or len(residual.blocks) > 1
    sets, set_size = (len(target.images), pixels) if differ else (1, len(target.images) * pixels)
    tasks_a_set = -(-set_size // layer.tiles_at_once)
    taps = layer.down.parts * layer.across.parts
    line = 8 * PRODUCT_ROWS
    tables = scratch + TILE_BYTES  # the sums come first
    words = simd.address_of(lengths)
    blocks = target.blocks.shape[1]
    while True:
        task = take_task(seat, sets * tasks_a_set)
        number, within = divmod(task, tasks_a_set)
        if number >= sets:
            return
        first = within * layer.tiles_at_once
        count = min(layer.tiles_at_once, set_size - first)
        groups = -(-count // PRODUCT_ROWS)

        _list_pixels(source, target, residual, layer, number * set_size + first, count, tables)

        source_blocks = _row_of(source.blocks, number)
        for first_block in range(0, blocks, PRODUCT_VECTORS):
            vectors = min(PRODUCT_VECTORS, blocks - first_block)
            weights = layer.weights + first_block * layer.depth * VECTOR_BYTES
            for group in range(groups):
                table = tables + group * (2 + taps) * line
                runs = Runs(table + 2 * line, taps, source_blocks, words, len(lengths), layer.word)
                tile_operations.multiply_in_place(vectors, runs, weights, scratch)
                for vector in range(vectors):
                    tile_operations.write_pixels(
                        scratch + vector * VECTOR_BYTES,
                        first_block + vector,
                        layer.finish,
                        layer.ending,
                        Outlet(0, _row_of(target.blocks, number), table),
                        Outlet(0, _row_of(residual.blocks, number), table + line),
                    )
