"""From the paths that a user names to one task for each output."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix
from pathlib import Path

from lfrt.core.errors import Error
from lfrt.core.io import images, video
from lfrt.core.io.files import scenes_in, visible


@dataclass(frozen=True)
class Task:
    name: str
    paths: tuple[Path, ...]  # one scene, or a rig's videos row by row
    is_take: bool = False
    frames: range | None = None  # of a take that is cut into segments
    fault: str | None = None  # known before any work

    def stamps(self) -> list[tuple[str, int, int]]:
        """Enough to see that an input has changed."""
        files = [f for path in self.paths for f in (visible(path) if path.is_dir() else [path])]
        return [(f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in files if f.is_file()]


def find_tasks(
    inputs: Sequence[Path], output: Path, single_images: bool, segment: int | None
) -> list[Task]:
    videos = [path for path in inputs if _is_video(path)]
    stem = re.sub(r"[\W_]*\d*$", "", commonprefix([path.stem for path in videos]))  # noqa: RUF071
    tasks = [Task(stem or "take", tuple(path.resolve() for path in videos), True)] if videos else []
    for path in dict.fromkeys(path.absolute() for path in inputs if path not in videos):
        tasks += [_task(each) for each in _entries(path, output.resolve(), single_images)]
    if segment:
        tasks = [part for task in tasks for part in _segments(task, segment)]
    names = Counter(task.name.casefold() for task in tasks)
    clash = "Another input has this name, and outputs are named after inputs. Rename one."
    return [replace(t, fault=clash) if names[t.name.casefold()] > 1 else t for t in tasks]


def _is_video(path: Path) -> bool:
    return path.suffix.lower() in video.SUFFIXES and not path.is_dir()


def _rig_in(folder: Path) -> list[Path]:
    """Its videos in the order of their numbers, unless they only lie beside scenes or views."""
    try:
        entries = visible(folder) if folder.is_dir() else []
    except OSError:  # reading it as a scene will say why
        return []
    videos = [entry for entry in entries if _is_video(entry)]
    pictures = sum(entry.suffix.lower() in images.SUFFIXES for entry in entries)
    if pictures >= 4 or (len(videos) < 4 and scenes_in(folder) != [folder]):
        return []
    return sorted(videos, key=lambda p: re.sub(r"\d+", lambda n: n[0].zfill(20), p.name.casefold()))


def _entries(path: Path, output: Path, single_images: bool) -> list[Path]:
    try:
        found = [path] if _rig_in(path) else scenes_in(path)
        if single_images and path.is_dir():
            pictures = [entry for entry in visible(path) if entry.suffix.lower() in images.SUFFIXES]
            found = sorted({*found, *pictures} - {path}) or [path]
    except OSError:
        return [path]
    return [each for each in found if each.resolve() != output] or [path]


def _task(path: Path) -> Task:
    if rig := _rig_in(path):
        return Task(path.resolve().name, tuple(rig), True)
    named = path.resolve() if path.name == ".." else path
    return Task(named.name if path.is_dir() else named.stem, (path,))


def _segments(task: Task, length: int) -> Iterator[Task]:
    try:
        count = len(video.index_of(task.paths[0]).times) if task.is_take else 0
    except Error:  # the task will fail by itself
        count = 0
    if not count:
        yield task
    for start in range(0, count, length):
        frames = range(start, min(start + length, count))
        yield replace(task, name=f"{task.name}_{start:06}", frames=frames)
