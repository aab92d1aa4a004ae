"""A loop whose frames never leave the GPU: torch tensors in, one reused tensor out.

With no GPU, the same loop runs on the CPU.
"""

import torch

import lfrt

HEIGHT, WIDTH = 120, 160
ROW = [(3, column) for column in range(7)]

device = "cuda" if torch.cuda.is_available() else "cpu"
stream = torch.cuda.current_stream() if device == "cuda" else None
texture = torch.rand(1, 3, 40, 60, device=device)
scene = torch.nn.functional.interpolate(texture, scale_factor=4, mode="bilinear")[0]
scene = (scene * 255).byte().permute(1, 2, 0)


def capture(step):
    """Stands in for four cameras, which see a moving wall 6 pixels apart. Any strides will do."""
    return [scene[y : y + HEIGHT, step + x : step + x + WIDTH] for y in (0, 6) for x in (0, 6)]


views = torch.empty(len(ROW), HEIGHT, WIDTH, 3, dtype=torch.uint8, device=device)
error = torch.zeros((), device=device)
with lfrt.load(device=device) as engine:
    engine.warm_up((HEIGHT, WIDTH), select=ROW)
    for step in range(5):
        # This returns at once. What follows on the same stream sees the finished views.
        engine(capture(step), select=ROW, out=views, stream=stream)
        truth = scene[3 : 3 + HEIGHT, step + 3 : step + 3 + WIDTH]
        error = error.maximum((views[3].float() - truth).abs().mean())
    print(f"mean error of the central view: {error:.2f} of 255")
    print(f"{engine}: {engine.stats.times['frame'].p50:.1f} ms a frame")
