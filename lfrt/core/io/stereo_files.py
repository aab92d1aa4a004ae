"""Files that hold a stereo camera's pictures one after another: MPO and HEIC."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from lfrt.core.encoding import FileFacts
from lfrt.core.errors import Error, brief
from lfrt.core.io import images

HEIF_SUFFIXES = (".heic", ".heif")
SUFFIXES = (".mpo", *HEIF_SUFFIXES)
MP_ENTRIES = 0xB002
OF_ANOTHER_CAMERA = ("Multi-Frame Image: (Disparity)", "Multi-Frame Image: (Multi-Angle)")
SAME_SIZE = 0.03  # a thumbnail or a gain map differs by more

Pictures = list[NDArray[Any]]


def read_pictures(path: Path) -> tuple[Pictures, FileFacts]:
    """Those of its cameras. A file that is only a photograph has one."""
    if path.suffix.lower() in HEIF_SUFFIXES:
        return _read_heif(path)
    first = images.read_image(path)
    facts = images.image_facts(path)
    data = path.read_bytes()
    others = [images.decode_image(path, data[start:]) for start in _further_starts(path, data)]
    return [first, *(each for each in others if _is_alike(first, each))], facts


def _is_alike(first: NDArray[Any], other: NDArray[Any]) -> bool:
    return bool(np.allclose(other.shape, first.shape, SAME_SIZE))


def _further_starts(path: Path, data: bytes) -> list[int]:
    """Some cameras call their MPO a JPEG. A phone's JPEG may hold a preview in the same way."""
    if not data.startswith(b"\xff\xd8"):
        return []
    try:
        with Image.open(path) as image:
            entries = getattr(image, "mpinfo", {}).get(MP_ENTRIES, [])
            starts = []
            for number, entry in enumerate(entries):
                is_camera = entry["Attribute"]["MPType"] in OF_ANOTHER_CAMERA
                if number and (is_camera or path.suffix.lower() == ".mpo"):
                    image.seek(number)
                    starts.append(vars(image)["offset"])
            return starts
    except Image.DecompressionBombError:  # no stereo camera has so many pixels
        return []
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise Error(f"{path} is not a whole MPO file ({brief(error)}). Copy it again.") from error


def _read_heif(path: Path) -> tuple[Pictures, FileFacts]:
    """A phone's spatial photo has its two cameras after a larger picture for flat screens."""
    import pi_heif

    try:
        held = list(pi_heif.open_heif(path, convert_hdr_to_8bit=False))
        cameras = [each for each in held if each.size == held[-1].size]
        if len(cameras) == 3:
            cameras = [each for each in cameras if not each.info["primary"]]
        pictures = [np.atleast_3d(np.asarray(each))[..., :3].copy() for each in cameras]
    except (OSError, ValueError, RuntimeError, EOFError, SyntaxError) as error:
        raise Error(f"{path} is not a whole HEIC file ({brief(error)}). Copy it again.") from error
    return pictures, FileFacts(None, cameras[0].info.get("icc_profile") or None)
