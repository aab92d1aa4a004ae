"""What each kind of network is asked to get right in one training step."""

from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from lfrt.nets.autocast import in_bfloat16
from lfrt.nets.distgasr.network import DistgASR
from lfrt.nets.guided.network import Guided
from lfrt.nets.lfttsr.blending import SIDE, VIEW_COUNT
from lfrt.nets.lfttsr.network import LFTTSR
from lfrt.nets.lfttsr.resizing import SCALE
from lfrt.nets.live.network import Live
from lfrt.nets.vslfafe.network import VSLFAFE
from lfrt.nets.vslfafe.stacked import StackedForward
from lfrt.training.losses import epi_penalty, penalty
from lfrt.training.patches import Patches
from lfrt.training.recipes import Recipe

STAGE_SHARES = (0.3, 0.15, 0.55)  # of the steps, for AHQRG, TTSR and LFREFINE


def _mosaic(views: Tensor) -> Tensor:
    return views.transpose(2, 3).flatten(3).flatten(1, 2)[:, None]


class NewViews:
    """From the cameras' views to all of them."""

    def __init__(
        self,
        network: VSLFAFE | Guided | Live | DistgASR,
        recipe: Recipe,
        patches: Patches,
        steps: int,
    ) -> None:
        self.network = network
        self.recipe = recipe
        self.patches = patches
        self.stages = [range(steps)]
        self._stacked = StackedForward(network) if isinstance(network, VSLFAFE) else None
        self._captured = list(network.description.grid.camera_rows)

    def loss(self, step: int, device: torch.device) -> Tensor:
        truth = torch.from_numpy(self.patches.batch(step, self.recipe.batch)).to(device)
        with in_bfloat16(device, self.recipe.bfloat16):
            error = self._error(truth, step)
        return penalty(error, self.recipe.loss)

    def _error(self, truth: Tensor, step: int) -> Tensor:
        cameras = truth[:, self._captured][:, :, self._captured]
        if self._stacked:
            return self._stacked(cameras.flatten(1, 2)) - truth.flatten(1, 2)
        if not isinstance(self.network, Guided | Live):
            made: Tensor = self.network(_mosaic(cameras))
            return made - _mosaic(truth)
        grid = np.ndindex(truth.shape[1:3])
        novel = [place for place in grid if not set(place) <= set(self._captured)]
        rng = np.random.default_rng((self.patches.seed, step, 1))
        places = torch.tensor(
            rng.choice(novel, (len(truth), self.recipe.views)), device=truth.device
        )
        wanted = truth[torch.arange(len(truth))[:, None], places[..., 0], places[..., 1]]
        return self.network.luma_at(cameras.flatten(1, 2), places.float()) - wanted


class LargerViews:
    """AHQRG, TTSR and LFREFINE in turn, each on what the finished ones before it make."""

    def __init__(self, network: LFTTSR, recipe: Recipe, patches: Patches, steps: int) -> None:
        self.network = network
        self.recipe = recipe
        self.patches = patches
        ends = [round(share * steps) for share in accumulate(STAGE_SHARES)]
        self.stages = [range(*pair) for pair in zip([0, *ends], ends, strict=False)]
        self._drafted: Patches | None = None

    def loss(self, step: int, device: torch.device) -> Tensor:
        with in_bfloat16(device, self.recipe.bfloat16):
            if step in self.stages[2]:
                return self._refinement(step, device)
            truth = _planar(self.patches.batch(step, self.recipe.batch), device)
            small = self.network.bicubic.shrink(truth)
            with torch.set_grad_enabled(step in self.stages[0]):
                references = self.network.reference(small)
            if step in self.stages[0]:
                return penalty(references - truth[VIEW_COUNT // 2 :: VIEW_COUNT], self.recipe.loss)
            rng = np.random.default_rng((self.patches.seed, step, 1))
            scenes = np.arange(len(references)).repeat(self.recipe.views)
            views = scenes * VIEW_COUNT + rng.integers(VIEW_COUNT, size=len(scenes))
            drafts = self.network.draft(small[views], references[scenes])
            return penalty(drafts - truth[views], self.recipe.loss)

    def _refinement(self, step: int, device: torch.device) -> Tensor:
        if self._drafted is None:  # once for each scene, which halves the cost of a step
            pairs = {name: self._with_draft(s, device) for name, s in self.patches.scenes.items()}
            self._drafted = replace(self.patches, scenes=pairs, alignment=SCALE)
        truth, drafts = _planar(self._drafted.batch(step, self.recipe.batch), device).chunk(2, 1)
        error = (self.network.lfrefine(drafts) - truth).view(-1, SIDE, SIDE, *truth.shape[2:])
        return penalty(error, self.recipe.loss) + epi_penalty(error, self.recipe.loss)

    @torch.no_grad()
    def _with_draft(self, scene: np.ndarray, device: torch.device) -> np.ndarray:
        """The luma of the truth and of TTSR's result, as two planes."""
        rows, columns = (side - side % SCALE for side in scene.shape[2:4])
        truth = _planar(scene[None, :, :, :rows, :columns], device)
        small = self.network.bicubic.shrink(truth)
        reference = self.network.reference(small)
        drafts = torch.cat([self.network.draft(row, reference) for row in small.split(SIDE)])
        pair = torch.stack([truth[:, 0], drafts[:, 0]], -1)
        return np.asarray(pair.unflatten(0, (SIDE, SIDE)).half().cpu())


def _planar(batch: np.ndarray, device: torch.device) -> Tensor:
    """(N, U, V, H, W[, planes]) as (N·U·V, planes, H, W)."""
    views = torch.from_numpy(batch).to(device, torch.float32).flatten(0, 2)
    return views[:, None] if views.ndim == 3 else views.permute(0, 3, 1, 2).contiguous()
