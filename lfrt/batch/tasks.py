"""From the paths that a user names to one task for each output."""

import hashlib
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix
from pathlib import Path

from lfrt.batch.ledger import Ledger
from lfrt.core.errors import Error
from lfrt.core.io import images, video
from lfrt.core.io.files import holds_views, is_eslf, opens, scenes_beside, visible
from lfrt.core.io.naming import by_corner, by_side
from lfrt.core.io.takes import Take


@dataclass(frozen=True)
class Task:
    name: str
    paths: tuple[Path, ...]  # one scene, or each camera's image or video, row by row
    is_take: bool = False
    frames: range | None = None  # of a take that is cut into segments

    def stamps(self) -> list[tuple[str, int, int]]:
        """Enough to see that an input has changed."""
        files = [f for path in self.paths for f in (inputs_in(path) if path.is_dir() else [path])]
        return [(f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in files if f.is_file()]

    def names(self) -> Iterator[str]:
        """Its own, then with its folder's before it, and last one that only this input has."""
        yield self.name
        folder = next((p.name for p in self.paths[0].resolve().parents if p.name != self.name), "")
        yield f"{folder}_{self.name}"
        digest = hashlib.sha256(repr([str(path.resolve()) for path in self.paths]).encode())
        yield f"{folder}_{self.name}_{digest.hexdigest()[:8]}"


def inputs_in(folder: Path) -> list[Path]:
    """Without what a batch has written there."""
    outputs = Ledger(folder).outputs()
    return [entry for entry in visible(folder) if entry not in outputs]


def find_tasks(inputs: Sequence[Path], output: Path, single_images: bool) -> list[Task]:
    """With `single_images`, each picture is a scene and each video a take."""
    paths = list(dict.fromkeys(path.absolute() for path in inputs))
    videos = [path for path in paths if _is_video(path)]
    pictures = [path for path in paths if _is_picture(path)]
    # A file that holds several cameras is a scene by itself, and then so are the others.
    are_cameras = len(pictures) > 1 and not single_images and not opens(pictures[0])
    grouped = [] if single_images else [*videos, *(pictures if are_cameras else [])]
    tasks = []
    for rig in _rigs([path for path in grouped if path in videos]):
        tasks.append(Task(_common_stem(rig) or "take", _by_corner(rig) or tuple(rig), True))
    for rig in _rigs([path for path in grouped if path in pictures]):
        tasks.append(Task(_common_stem(rig) or rig[0].resolve().parent.name, tuple(rig)))
    for path in paths:
        if path not in grouped:
            tasks += _tasks_in(path, output.resolve(), single_images) or [_single(path)]
    return list({tuple(path.resolve() for path in task.paths): task for task in tasks}.values())


def _rigs(files: list[Path]) -> list[list[Path]]:
    """Each folder's files are one, unless every camera has a folder of its own."""
    folders = [list(group) for _, group in itertools.groupby(files, lambda path: path.parent)]
    return folders if all(len(group) > 1 for group in folders) else [files]


def _common_stem(files: list[Path]) -> str:
    return re.sub(r"[\W_]*\d*$", "", commonprefix([path.stem for path in files]))  # noqa: RUF071


def left_out(inputs: Sequence[Path], tasks: Sequence[Task]) -> list[Path]:
    """The files in the named folders that no task reads, other than those beside a scene's
    views."""
    used = {path.resolve() for task in tasks for path in task.paths}

    def unused(path: Path) -> Iterator[Path]:
        if path.resolve() not in used:
            yield from itertools.chain(*map(unused, inputs_in(path))) if path.is_dir() else [path]

    return [path for given in inputs for path in unused(given)]


def _is_video(path: Path) -> bool:
    return path.suffix.lower() in video.SUFFIXES and not path.is_dir()


def _is_picture(path: Path) -> bool:
    return path.suffix.lower() in images.SUFFIXES and not (path.is_dir() or is_eslf(path))


def _by_corner(videos: list[Path]) -> tuple[Path, ...]:
    return tuple(itertools.chain(*by_corner(videos) or [by_side(videos) or []]))


def _tasks_in(path: Path, output: Path, single_images: bool) -> list[Task]:
    if not path.is_dir():
        return [_single(path)]
    try:
        entries = inputs_in(path)
        scenes = scenes_beside(path, entries)
        is_scene = holds_views(path, entries) and not single_images
    except OSError:  # reading it as a scene will say why
        return []
    videos = [entry for entry in entries if _is_video(entry)]
    tasks = [_single(path)] * is_scene
    if single_images:
        tasks += [
            _single(e)
            for e in entries
            if e in videos or (e.suffix.lower() in images.SUFFIXES and not is_eslf(e))
        ]
    # A few videos beside scenes, or videos named after them, are previews.
    elif (rig := [v for v in videos if v.stem not in {s.stem for s in scenes}]) and (
        len(rig) >= 4 or not (scenes or is_scene)
    ):
        numbered = sorted(
            rig, key=lambda p: re.sub(r"\d+", lambda n: n[0].zfill(20), p.name.casefold())
        )
        tasks.append(Task(path.resolve().name, _by_corner(rig) or tuple(numbered), True))
    for scene in scenes:
        found = _tasks_in(scene, output, single_images)
        is_for_outputs = scene.resolve() == output or Ledger(scene).is_claimed()
        tasks += found or ([] if is_for_outputs else [_single(scene)])
    return tasks


def _single(path: Path) -> Task:
    named = path.resolve() if path.name == ".." else path
    return Task(named.name if path.is_dir() else named.stem, (path,), _is_video(path))


def segments(task: Task, length: int | None, open_take: Callable[[Task], Take]) -> list[Task]:
    if not (length and task.is_take):
        return [task]
    try:
        take = open_take(task)
    except Error:  # the task will fail by itself
        return [task]
    cuts = (range(start, min(start + length, len(take))) for start in range(0, len(take), length))
    return [replace(task, name=f"{task.name}_{cut.start:06}", frames=cut) for cut in cuts]
