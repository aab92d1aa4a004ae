"""A bundle on disk. It holds no code, and each file is checked as it is read."""

import hashlib
import io
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lfrt.core.errors import Error
from lfrt.runtime.bundle.manifest import Manifest, parse_manifest, stage_file

MANIFEST = "manifest.json"
ENGINES = "engines"
SHIPPED = Path(__file__).parents[1] / "bundles"
EXTERNAL_DATA_KEY = "location"
DEFAULT_MODEL = "guided"


class Reference(NamedTuple):
    """Float luma, and what PyTorch made of it."""

    views: NDArray[Any]
    dense: NDArray[Any]


@dataclass(frozen=True)
class Bundle:
    path: Path
    manifest: Manifest

    def read(self, name: str) -> bytes:
        file = self.path / name
        try:
            if file.exists() and not (
                file.is_file() and file.resolve().parent == self.path.resolve()
            ):
                raise Error(f"{file} leads outside the bundle. Copy the bundle without links.")
            data = file.read_bytes()
        except OSError as error:
            raise Error(
                f"Cannot read {file}: {error.strerror}. Copy or build the bundle again."
            ) from error
        if hashlib.sha256(data).hexdigest() != self.manifest.files.get(name):
            raise Error(f"{file} is torn or changed. Copy or build the bundle again.")
        if name.endswith(".onnx") and EXTERNAL_DATA_KEY.encode() in data:
            raise Error(f"{file} takes data from outside the bundle. Build the bundle again.")
        return data

    def stages(self, variant: str) -> list[bytes]:
        return [self.read(stage_file(variant, i)) for i in range(len(self.manifest.stages))]

    def references(self) -> list[Reference]:
        def array(index: int, part: str) -> NDArray[Any]:
            loaded: NDArray[Any] = np.load(io.BytesIO(self.read(_reference_file(index, part))))
            return loaded

        return [
            Reference(*(array(index, part) for part in Reference._fields))
            for index in range(self.manifest.references)
        ]


def shipped_names() -> list[str]:
    return sorted(manifest.parent.name for manifest in SHIPPED.glob(f"*/{MANIFEST}"))


def open_bundle(model: str | os.PathLike[str] | None = None) -> Bundle:
    """A bundle's folder, a shipped name, or the default model. A folder wins over a name."""
    path = SHIPPED / DEFAULT_MODEL if model is None else Path(model)
    if not (path / MANIFEST).is_file() and str(model) in shipped_names():
        path = SHIPPED / path
    if path.is_file():
        raise Error(f"{path} is a file, not a bundle. Make one: lfrt build {path} -o BUNDLE")
    try:
        data = (path / MANIFEST).read_bytes()
    except OSError as error:
        raise Error(
            f"{path} is not a bundle ({MANIFEST}: {error.strerror}). Name a folder that "
            f"`lfrt build` wrote, or a shipped model: {', '.join(shipped_names())}."
        ) from error
    bundle = Bundle(path, parse_manifest(data, path))
    for name in bundle.manifest.files:
        if Path(name).name != name:
            raise Error(f"The manifest of {path} names {name}, outside the bundle. Build it again.")
        bundle.read(name)
    return bundle


def write_bundle(
    folder: Path, manifest: Manifest, files: Mapping[str, bytes], references: Sequence[Reference]
) -> Bundle:
    """Write into a scratch folder; `atomic.staged` then puts it in place."""
    files = dict(files)
    for index, reference in enumerate(references):
        for part, array in reference._asdict().items():
            stream = io.BytesIO()
            np.save(stream, array)
            files[_reference_file(index, part)] = stream.getvalue()
    folder.mkdir(exist_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    digests = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    manifest = replace(manifest, files=digests, references=len(references))
    (folder / MANIFEST).write_text(manifest.to_json(), "utf-8")
    return Bundle(folder, manifest)


def _reference_file(index: int, part: str) -> str:
    return f"reference{index}_{part}.npy"
