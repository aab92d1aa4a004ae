"""Traced linear operators as plain convolutions over features.

Before: a convolution of any stride, dilation and rank, on any arrangement of views.
After: size-preserving convolutions, with the sites that share weights (the views) as rows.
Valid when each output reads the same features at the same offsets at every pixel, with zeros
exactly where an offset leaves the frame.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfrt.export.rewrite.places import ZERO, Ids, NearMissError, distinct
from lfrt.export.rewrite.program import Conv, Mean, Program
from lfrt.graphs.evaluation import windows

MAX_COPIES = 4
FEW_FEATURES = 256


def lift_convolution(
    program: Program,
    places: Ids,
    weight: NDArray[Any],
    bias: NDArray[Any],
    attributes: Mapping[str, Any],
    module: str,
) -> Ids:
    axes = places.ndim - 2
    if attributes.get("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        raise NearMissError("its padding depends on the size")
    taps = np.moveaxis(windows(places, weight.shape[2:], attributes), 1, 1 + axes)
    patches = taps.reshape(-1, places.shape[1], math.prod(weight.shape[2:]))
    flat = weight.reshape(*weight.shape[:2], -1)
    before = len(program.layers)
    result = lift_product(program, patches, flat, bias, module, attributes.get("group", 1))
    new_layers = [layer for layer in program.layers[before:] if isinstance(layer, Conv)]
    if max(attributes.get("dilations", [1])) > max(max(layer.dilations) for layer in new_layers):
        program.fired["dilated convolution → plain, with the views on the batch axis"] += 1
    if max(attributes.get("strides", [1])) > 1:
        program.fired["strided convolution across views → over the stacked views"] += 1
    return np.moveaxis(result.reshape(*taps.shape[: 1 + axes], -1), -1, 1)


def lift_product(
    program: Program,
    patches: Ids,
    weight: NDArray[Any],
    bias: NDArray[Any],
    module: str,
    groups: int = 1,
) -> Ids:
    """Patches (positions, channels, taps) times weights (outputs, channels, taps)."""
    probe = program.probe
    anchor = _anchor(patches)
    features, pixels = probe.split(patches[:, :, anchor])
    pixel = pixels[:, features.all(0).argmax()]
    framewide = bool((pixel == probe.pixels).all())
    _, site = distinct(features)
    sites = []
    for number in range(site.max() + 1):
        here = site == number
        sites.append(_site_taps(program, patches[here], pixel[here], framewide))

    features_by_site = [np.unique(site[0][site[0] != ZERO]) for site in sites]
    if (
        sum(map(len, features_by_site))
        > MAX_COPIES * len(np.unique(np.concatenate(features_by_site)))
        > FEW_FEATURES * MAX_COPIES
    ):
        raise NearMissError("stacking the views that it reads would copy each many times")
    outputs = program.new_features(len(sites), len(weight), framewide=framewide)
    inputs = []
    patterns = []
    for read, down, right in sites:
        first, channel = distinct(read[read != ZERO])
        inputs.append(read[read != ZERO][first])
        numbered = np.full(read.shape, -1)
        numbered[read != ZERO] = channel
        patterns.append(np.stack([numbered, down, right]))
    first, family = distinct(np.stack(patterns))
    layers = []
    for number, example in enumerate(first):
        rows = np.flatnonzero(family == number)
        kernel, pads, dilations = _kernel(patterns[example], weight, groups)
        stacked = np.stack([inputs[row] for row in rows])
        layers.append(Conv(outputs[rows], module, stacked, kernel, bias, pads, dilations, groups))
    program.layers += layers
    return probe.places(outputs[site], pixel[:, None])


def _anchor(patches: Ids) -> int:
    """The tap nearest the middle that never falls on padding. Its pixel is the output's."""
    unpadded_taps = np.flatnonzero(patches.all(0).any(0))
    if not len(unpadded_taps):
        raise NearMissError("its padding changes the size")
    return int(unpadded_taps[np.abs(unpadded_taps - (patches.shape[2] - 1) / 2).argmin()])


def _site_taps(program: Program, patches: Ids, pixel: Ids, framewide: bool) -> tuple[Ids, Ids, Ids]:
    """Each tap's feature and offset, if they are the same at every pixel of this site."""
    probe = program.probe
    example = patches.argmax(0)  # any position at which the tap is not padding
    features, pixels = probe.split(patches.max(0))
    is_pixel = features != ZERO
    down = (pixels // probe.width - pixel[example] // probe.width) * is_pixel
    right = (pixels % probe.width - pixel[example] % probe.width) * is_pixel
    if framewide:
        expected = probe.places(features, probe.pixels * is_pixel)[None]
    else:
        if not np.array_equal(np.unique(pixel), np.arange(probe.pixels)):
            raise NearMissError("it skips pixels")
        moved, inside = probe.shifted(pixel[:, None, None], down, right)
        expected = probe.places(features, moved) * (inside & is_pixel)
    if (patches != expected).any():
        raise NearMissError("it does not treat every pixel alike")
    return features, down, right


def _kernel(
    pattern: Ids, weight: NDArray[Any], groups: int
) -> tuple[NDArray[Any], tuple[int, ...], tuple[int, ...]]:
    """The weights rearranged by feature and offset, which mirrors those that saw a flip."""
    channel, *offsets = pattern
    if groups > 1:
        keeps_channels = (channel == np.arange(len(channel))[:, None]).all()
        if not keeps_channels or any((offset != offset[0]).any() for offset in offsets):
            raise NearMissError("its groups span views")
        channel, *offsets = pattern[:, : weight.shape[1]]
    is_pixel = channel >= 0
    steps = [int(np.gcd.reduce(offset, None)) or 1 for offset in offsets]
    before, after = [-int(o.min()) for o in offsets], [int(o.max()) for o in offsets]
    size = [(b + a) // step + 1 for b, a, step in zip(before, after, steps, strict=True)]
    place = [(o[is_pixel] + b) // step for o, b, step in zip(offsets, before, steps, strict=True)]
    kernel = np.zeros((channel.max() + 1, *size, len(weight)))
    np.add.at(kernel, (channel[is_pixel], *place), weight[:, is_pixel].T)
    return np.moveaxis(kernel, -1, 0), (*before, *after), tuple(steps)


def lift_reduction(
    program: Program, places: Ids, axes: tuple[int, ...], mean: bool, module: str
) -> Ids:
    """A sum or mean across features, or a mean over whole planes. The result is flat."""
    probe = program.probe
    count = math.prod(places.shape[axis] for axis in axes)
    members = np.moveaxis(places, axes, range(-len(axes), 0)).reshape(-1, count)
    pixels = probe.split(members)[1]
    if (pixels != pixels[:, :1]).any():
        planes = np.sort(members)[:, : count - count % probe.pixels]
        features = probe.split(planes[:, :: probe.pixels])[0]
        covers_planes = not count % probe.pixels and np.array_equal(
            probe.planes(features).ravel(), planes.ravel()
        )
        if not (mean and covers_planes):
            raise NearMissError("it is not a mean over whole views")
        pooled, numbers = np.unique(features, return_inverse=True)
        means = program.new_features(len(pooled), framewide=True)
        program.layers.append(Mean(means, module, pooled))
        members = probe.places(means[numbers].reshape(features.shape), probe.pixels)
    count = members.shape[1]
    if count == 1:
        return members
    weight = np.full((1, count, 1), 1 / count if mean else 1)
    return lift_product(program, members[:, :, None], weight, np.zeros(1), module)
