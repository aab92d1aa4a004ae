"""A bundle on disk. It holds no code, and each file is checked as it is read."""

import hashlib
import io
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lfrt.core.aliases import Arrays
from lfrt.core.errors import Error
from lfrt.core.limits import EXTERNAL_DATA_KEY
from lfrt.model import DENSE, VIEWS
from lfrt.runtime.bundle.manifest import Manifest, parse_manifest

MANIFEST = "manifest.json"
ENGINES = "engines"
SHIPPED = Path(__file__).parents[1] / "bundles"
DEFAULT_MODEL = "live"
ROW_MODEL = "pair"  # what the commands take for cameras in a row


class Reference(NamedTuple):
    """A frame as the stages see it, and what PyTorch made of it.

    Light fields are (U, V, H, W) luma or maps, or (U, V, H, W, 3) YCbCr. A large result is stored
    thinned, with every few rows and columns only.
    """

    inputs: Arrays
    outputs: Arrays

    @property
    def views(self) -> NDArray[Any]:
        return self.inputs[VIEWS]

    @property
    def dense(self) -> NDArray[Any]:
        return self.outputs[DENSE]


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

    def graphs(self) -> list["Bundle"]:
        """One for each range of frame sizes. Most bundles have a single one."""
        others = [replace(other, files=self.manifest.files) for other in self.manifest.others]
        return [self, *(Bundle(self.path, other) for other in others)]

    def stages(self, variant: str) -> list[bytes]:
        manifest = self.manifest
        return [self.read(manifest.stage_file(variant, i)) for i in range(len(manifest.stages))]

    def references(self) -> list[Reference]:
        manifest = self.manifest
        description = self.manifest.description

        def arrays(index: int, ports: Iterable[Any]) -> Arrays:
            files = {port.name: _reference_file(manifest, index, port.name) for port in ports}
            stored = {name: file for name, file in files.items() if file in manifest.files}
            return {name: np.load(io.BytesIO(self.read(file))) for name, file in stored.items()}

        results = (*description.outputs, *description.watches)
        return [
            Reference(arrays(index, description.inputs), arrays(index, results))
            for index in range(manifest.references)
        ]


def shipped_names() -> list[str]:
    return sorted(manifest.parent.name for manifest in SHIPPED.glob(f"*/{MANIFEST}"))


def open_bundle(model: str | os.PathLike[str] | None = None) -> Bundle:
    """A bundle's folder, a shipped name, or the default model. A folder wins over a name."""
    if not isinstance(model, str | os.PathLike | None):
        raise Error(f"A model is a bundle's folder or a shipped name, not {model!r}.")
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


def reference_files(manifest: Manifest, references: Sequence[Reference]) -> dict[str, bytes]:
    files = {}
    for index, reference in enumerate(references):
        for name, array in (reference.inputs | reference.outputs).items():
            stream = io.BytesIO()
            np.save(stream, array)
            files[_reference_file(manifest, index, name)] = stream.getvalue()
    return files


def write_bundle(folder: Path, manifest: Manifest, files: Mapping[str, bytes]) -> Bundle:
    """Write into a scratch folder; `atomic.staged` then puts it in place."""
    folder.mkdir(exist_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    digests = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    manifest = replace(manifest, files=digests)
    (folder / MANIFEST).write_text(manifest.to_json(), "utf-8")
    return Bundle(folder, manifest)


def _reference_file(manifest: Manifest, index: int, name: str) -> str:
    return f"{manifest.prefix}reference{index}_{name}.npy"
