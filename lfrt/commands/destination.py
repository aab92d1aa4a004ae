"""What `lfrt run` writes, as its output's name and --to say together."""

from pathlib import Path

from lfrt.core.errors import Error
from lfrt.core.io import animation, containers, images, writing
from lfrt.core.io.files import ImageLayout, is_eslf
from lfrt.outputs.form import Form, Kind

BY_SUFFIX: dict[str, Kind] = {
    **dict.fromkeys(containers.SUFFIXES, "npy"),
    **dict.fromkeys(animation.VIDEOS, "video"),
    ".mat": "mat",
    ".h5": "h5",
    ".gif": "gif",
    ".webp": "webp",
}


def kind_of(path: Path, named: Kind | None, layout: ImageLayout | None, is_one_view: bool) -> Kind:
    suffix = path.suffix.lower()
    is_image = suffix in images.SUFFIXES
    writing.check_suffix(path)
    if layout and (named not in (None, layout) or not is_image):
        raise Error("--output-layout is for views that are written as one image. Leave it out.")
    if named:
        return named
    if is_image and is_eslf(path):
        return "eslf"
    if layout or (is_image and is_one_view):
        return layout or "mosaic"
    if is_image and suffix not in BY_SUFFIX:
        raise Error(
            f"{path} is a single image. Say what it shows, as in --output-layout mosaic, "
            "--to quilt or --select 3,3."
        )
    return BY_SUFFIX.get(suffix, "views")


def check_file(path: Path, form: Form, is_take: bool) -> None:
    """That the file can hold the form. A folder can hold any."""
    if not writing.is_one_file(path):
        return
    if form.image_format != "png":
        raise Error("--image-format is for a folder of views. Leave it out.")
    suffixes = _of_a_take(form) if is_take else _of_a_scene(form.kind)
    if is_take and not suffixes:
        raise Error(
            f"{path.name} is one file, and a take has many views in each frame. Name a folder, or "
            "choose as in --to sbs, --to quilt or --select 3,3."
        )
    if path.suffix.lower() not in suffixes or (form.kind == "eslf") != is_eslf(path):
        names = "a name that ends in _eslf.png" if form.kind == "eslf" else ", ".join(suffixes)
        raise Error(
            f"{path.name} cannot hold --to {form.kind}. Name a folder{names and ', or '}{names}."
        )


def _of_a_scene(kind: Kind) -> list[str]:
    if kind == "views":
        return []
    if kind == "depth":
        return [*images.SUFFIXES, ".npy"]
    return [suffix for suffix, its in BY_SUFFIX.items() if its == kind] or list(images.SUFFIXES)


def _of_a_take(form: Form) -> list[str]:
    is_one_picture = form.is_one_file(is_take=True) or (
        form.kind == "video" and len(form.select or ()) == 1
    )
    return list(animation.VIDEOS) if is_one_picture else []
