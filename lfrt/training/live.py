"""What `live` is asked to get right: its views and, on generated scenes, the true disparity."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lfrt.core.scenes.rig_samples import RigSample, rig_sample
from lfrt.core.scenes.textures import Image
from lfrt.nets.autocast import in_bfloat16
from lfrt.nets.live.geometry import (
    CAMERAS,
    PLANE_STEP,
    SamplingGrid,
    enlarged,
    places_of,
    smoothed,
    unit_of,
)
from lfrt.nets.live.network import Live
from lfrt.nets.live.rendering import render
from lfrt.training.losses import penalty
from lfrt.training.recipes import Recipe

BASE_ERROR = 2.5  # of the first estimate, in pixels
WIDE = 14  # past this spread of disparities, the first estimate follows the surfaces
UNKNOWN_SIGN_SHARE = 0.15
# The weights of the planes' cross-entropy, and of the disparity's error at full and at half size.
GEOMETRY_WEIGHTS = (0.002, 0.001, 0.0005)


@dataclass(frozen=True)
class GeneratedRigs:
    """A new sample for every step. It depends only on the seed and the step."""

    patch: int
    seed: int
    photos: Sequence[Image] = ()
    count: int = 1000  # samples in a nominal epoch

    def fingerprint(self) -> str:
        return hashlib.sha256(b"".join(photo.tobytes() for photo in self.photos)).hexdigest()

    def sample(self, seed: tuple[int, ...], views: int) -> RigSample:
        return rig_sample(seed, self.patch, views, self.photos)

    def batch(self, step: int, size: int, views: int) -> RigSample:
        samples = (self.sample((self.seed, step, n), views) for n in range(size))
        return RigSample(*map(np.stack, zip(*samples, strict=True)))


class TrueGeometry:
    """The finest level only.

    The coarser ones share its weights, and are stood in for by the truth.
    """

    def __init__(self, network: Live, recipe: Recipe, rigs: GeneratedRigs, steps: int) -> None:
        self.network = network
        self.recipe = recipe
        self.rigs = rigs
        self.stages = [range(steps)]

    def loss(self, step: int, device: torch.device) -> Tensor:
        network = self.network
        recipe = self.recipe
        batch = self.rigs.batch(step, recipe.batch, recipe.views)
        views, truth, positions, wanted, near = (
            torch.from_numpy(each).to(device) for each in batch
        )
        views, truth, near = (each.flatten(0, 1) for each in (views, truth, near))
        rng = np.random.default_rng((self.rigs.seed, step))

        def for_each_camera(values: Tensor) -> Tensor:
            return values.to(device).repeat_interleave(CAMERAS).view(-1, 1, 1, 1)

        scenes = truth.view(recipe.batch, -1)
        wide = (scenes - scenes.mean(1, keepdim=True)).abs().amax(1) > WIDE
        blurred = enlarged(functional.avg_pool2d(truth, 8), 4)
        base = torch.where(for_each_camera(wide), blurred, for_each_camera(scenes.mean(1)))
        base = base + for_each_camera(torch.tensor(rng.normal(0, BASE_ERROR, recipe.batch)).float())
        near = near * for_each_camera(torch.tensor(rng.random(recipe.batch) > UNKNOWN_SIGN_SHARE))

        luma = views[:, :1]
        places = places_of(luma)
        unit = unit_of(luma)
        with in_bfloat16(device, recipe.bfloat16):
            swept = network.sweep(luma, smoothed(luma), base, SamplingGrid(places_of(base), unit))
            half = swept.disparity
            hints = network.hints(swept.features)
            surface, fine = network.describe(views, half, hints, places, unit, near, luma, half)
        made = render(
            surface, network.seed(surface), fine, positions, near, SamplingGrid(places, unit)
        )[0]
        error = made[:, 0].view_as(wanted) - wanted

        planes = network.sweep.planes
        offsets = (functional.pixel_unshuffle(truth, 2) - base).clamp(planes.min(), planes.max())
        shares = (1 - (offsets[:, :, None] - planes).abs() / PLANE_STEP).clamp(min=0).mean(1)
        geometry = (
            -(shares * swept.scores.log_softmax(1)).sum(1).mean(),
            ((surface[:, :1] - truth).abs() + 0.1).log().mean(),
            ((half - functional.avg_pool2d(truth, 2)).abs() + 0.2).log().mean(),
        )
        # The true geometry teaches quickly at first. The picture matters in the end.
        fading = 1 - 0.85 * step / len(self.stages[0])
        terms = [weight * term for weight, term in zip(GEOMETRY_WEIGHTS, geometry, strict=True)]
        return penalty(error[..., 2:-2, 2:-2], recipe.loss) + fading * torch.stack(terms).sum()
