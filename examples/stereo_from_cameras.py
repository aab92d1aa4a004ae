"""Four cameras or video files, through OpenCV, to a live stereo pair.

    python examples/stereo_from_cameras.py 0 1 2 3
    python examples/stereo_from_cameras.py a.mp4 b.mp4 c.mp4 d.mp4 --save stereo.avi

Name them top left, top right, bottom left, bottom right. Unless they are rectified, give
a --rig from `lfrt align`.
The live window needs `opencv-python` in place of `opencv-python-headless`.
"""

import argparse
from pathlib import Path

import cv2

import lfrt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("sources", nargs=4, help="camera numbers or video files")
parser.add_argument("--save", help="write a new .avi file instead of showing a window")
parser.add_argument("--rig", help="a file from `lfrt align`")
options = parser.parse_args()
cameras = [cv2.VideoCapture(int(s) if s.isdigit() else s) for s in options.sources]
if not all(camera.isOpened() for camera in cameras):
    parser.error("a source does not open")
if options.save and Path(options.save).exists():
    parser.error(f"{options.save} already exists")


def frames():
    while all([camera.grab() for camera in cameras]):  # noqa: C419 (all first, to keep them in step)
        yield [camera.retrieve()[1] for camera in cameras]


live = all(source.isdigit() for source in options.sources)
writer = None
with lfrt.load(channel_order="bgr", rig=options.rig) as engine:
    for pair in engine.stream(frames(), select=[(3, 1), (3, 5)], on_lag="drop" if live else "wait"):
        picture = cv2.hconcat(list(pair))
        if options.save:
            rate, size = cameras[0].get(cv2.CAP_PROP_FPS), picture.shape[1::-1]
            writer = writer or cv2.VideoWriter(
                options.save, cv2.VideoWriter.fourcc(*"MJPG"), rate, size
            )
            writer.write(picture)
        else:
            cv2.imshow("stereo (Esc quits)", picture)
            if cv2.waitKey(1) == 27:
                break
    print(f"{engine}: {engine.stats.frames} frames, {engine.stats.dropped} dropped")
if writer:
    writer.release()
