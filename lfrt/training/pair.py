"""What `pair` is asked to get right: its views, from the matcher's real mistakes."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lfrt.core import stereo
from lfrt.core.colour import rgb_of
from lfrt.core.scenes.pair_samples import pair_sample
from lfrt.core.scenes.rig_samples import RigSample
from lfrt.nets.autocast import in_bfloat16
from lfrt.nets.live.geometry import SamplingGrid, places_of, unit_of
from lfrt.nets.pair.network import Pair
from lfrt.nets.pair.rendering import render
from lfrt.training.live import GeneratedRigs
from lfrt.training.losses import penalty
from lfrt.training.recipes import Recipe

SHRINKS = (1, 1, 1, 0.7, 0.5)  # of the matcher's pictures, as for a large frame
GEOMETRY_WEIGHT = 0.003


@dataclass(frozen=True)
class GeneratedPairs(GeneratedRigs):
    def sample(self, seed: tuple[int, ...], views: int) -> RigSample:
        return pair_sample(seed, self.patch, views, self.photos)


class MatchedPairs:
    def __init__(self, network: Pair, recipe: Recipe, pairs: GeneratedPairs, steps: int) -> None:
        self.network = network
        self.recipe = recipe
        self.pairs = pairs
        self.stages = [range(steps)]

    def loss(self, step: int, device: torch.device) -> Tensor:
        recipe = self.recipe
        batch = self.pairs.batch(step, recipe.batch, recipe.views)
        shrinks = np.random.default_rng((self.pairs.seed, step)).choice(SHRINKS, recipe.batch)
        pictures = rgb_of(batch.cameras.transpose(0, 1, 3, 4, 2))
        matches = [
            stereo.match(pair[0], pair[1], shrink, int(near.flat[0]))
            for pair, shrink, near in zip(pictures, shrinks, batch.near, strict=True)
        ]
        first = np.stack([each.disparity[:, None] for each in matches])
        sure = np.stack([each.is_sure[:, None] for each in matches]).astype(np.float32)
        views, truth, near, start, trust = (
            torch.from_numpy(each).to(device).flatten(0, 1)
            for each in (batch.cameras, batch.disparity, batch.near, first, sure)
        )
        positions, wanted = (torch.from_numpy(x).to(device) for x in (batch.positions, batch.views))

        luma = views[:, :1]
        places, unit = places_of(luma), unit_of(luma)
        with in_bfloat16(device, recipe.bfloat16):
            surface, fine, seeds = self.network.describe(
                views, start, trust, places, unit, near, luma, start
            )
        made = render(surface, seeds, fine, positions, near, SamplingGrid(places, unit))[0]
        error = made[:, 0].view_as(wanted) - wanted
        geometry = ((surface[:, :1] - truth).abs() + 0.3).log().mean()
        return penalty(error[..., 2:-2, 6:-6], recipe.loss) + GEOMETRY_WEIGHT * geometry
