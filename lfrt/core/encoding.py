"""What a light field's stored values mean. It is decided once, where the pixels enter."""

import io
import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from lfrt.core.colour import DEPTHS, FLOAT_OVERSHOOT, from_unit, white_level
from lfrt.core.errors import Error, brief

# Shares of a frame's samples.
HIGHLIGHTS = 1 / 64  # lamps and reflections, which do not set a frame's level
DEFECTS = 0.005  # hot pixels and columns, far above the depth that the others fill
STRAYS = 0.0002  # just above that depth, where a deeper picture would have many
MOST_SAMPLES = 2**21


class FileFacts(NamedTuple):
    """What a file says about its pixels."""

    depth: int | None = None  # if it has one of its own. Its pixels then fill their type as read.
    profile: bytes | None = None  # ICC


@dataclass(frozen=True)
class Encoding:
    bits: int | None = None  # white is 2**bits - 1; without it, the type's own
    profile: bytes | None = None

    @classmethod
    def of(
        cls,
        pixels: NDArray[Any],
        bits: int | None = None,
        facts: FileFacts = FileFacts(),
        source: object = "the input",
    ) -> Self:
        """`bits` is what the user stated, if anything."""
        if facts.depth is None:
            white_level(pixels.dtype, bits)
            return cls(bits or found_bits(pixels), facts.profile)
        if bits not in (None, facts.depth):
            raise Error(f"{source} says that it has {facts.depth} bits. Leave --bits {bits} out.")
        return cls(8 * pixels.itemsize, facts.profile)

    def normalised(self, pixels: NDArray[Any]) -> NDArray[Any]:
        """Pixels whose type gives their white: as they are if it does, else floats up to 1."""
        white = white_level(pixels.dtype, self.bits)
        return pixels if white == white_level(pixels.dtype) else pixels.astype(np.float32) / white

    def to_unit(self, pixels: NDArray[Any]) -> NDArray[np.float32]:
        return pixels.astype(np.float32) / np.float32(white_level(pixels.dtype, self.bits))

    def from_unit(self, values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
        """The inverse of `to_unit`, for values from 0 to 1."""
        levels = values * np.float32(white_level(dtype, self.bits))
        return np.asarray(levels if dtype.kind == "f" else np.rint(levels), dtype)

    def filling(self, picture: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
        """In these integers, with white at their largest."""
        picture = self.normalised(picture)
        return picture if picture.dtype == dtype else from_unit(Encoding().to_unit(picture), dtype)

    def as_srgb_bytes(self, picture: NDArray[Any]) -> NDArray[np.uint8]:
        """One (H, W[, C]) picture, for a display or a file that takes no profile."""
        picture = self.filling(picture, np.dtype(np.uint8))
        return _in_srgb(picture, self.profile) if self.profile else picture


def _in_srgb(picture: NDArray[np.uint8], profile: bytes) -> NDArray[np.uint8]:
    from PIL import Image, ImageCms

    image = Image.fromarray(picture[..., 0] if picture.shape[2:] == (1,) else picture)
    try:
        converted = ImageCms.profileToProfile(
            image,
            io.BytesIO(profile),
            ImageCms.createProfile("sRGB"),
            outputMode="RGB",
        )
    except ImageCms.PyCMSError as error:
        raise Error(
            f"The input's colour profile does not work ({brief(error)}). Save it as sRGB."
        ) from error
    return np.asarray(converted)


def is_same_colour_space(first: bytes, second: bytes) -> bool:
    """Two makers' profiles for one space differ in their bytes, and not in what they do."""
    colours = np.indices((4, 4, 4), np.uint8).reshape(3, 8, 8).T.copy() * 80
    return first == second or bool(
        np.abs(_in_srgb(colours, first).astype(int) - _in_srgb(colours, second)).max() <= 3
    )


def _samples(pixels: NDArray[Any]) -> NDArray[Any]:
    """Evenly thinned along its two longest axes, and without those that are black."""
    step = math.ceil(math.sqrt(pixels.size / MOST_SAMPLES)) | 1
    longest = np.argsort(pixels.shape)[-2:]
    thinned = pixels[
        tuple(slice(None, None, step if a in longest else 1) for a in range(pixels.ndim))
    ]
    return np.asarray(thinned[(thinned > 0) & np.isfinite(thinned)], np.float32)


def bright_level(pixels: NDArray[Any]) -> float:
    """The brightest value, apart from highlights."""
    samples = _samples(pixels)
    return float(np.quantile(samples, 1 - HIGHLIGHTS)) if samples.size else 0.0


def found_bits(pixels: NDArray[Any]) -> int | None:
    """The least usual depth that holds all but a few values, where the type does not settle it."""
    if pixels.dtype == np.uint8:
        return None
    samples = _samples(pixels)
    is_float = pixels.dtype.kind == "f"
    if is_float:
        level = bright_level(samples)
        are_levels = level > 1 and bool(np.all(samples == np.rint(samples)))
        if not (level > FLOAT_OVERSHOOT or are_levels):
            return None
    for bits in DEPTHS if samples.size else ():
        end = 2**bits * (1.5 if is_float else 1)  # a network's floats may overshoot
        beyond = samples[samples >= end]
        has_gap = np.count_nonzero(beyond < 4 * end) <= STRAYS * samples.size
        if has_gap and beyond.size <= (HIGHLIGHTS if is_float else DEFECTS) * samples.size:
            return bits
    return 16
