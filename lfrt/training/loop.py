"""The training loop, with a state file from which it resumes exactly."""

import hashlib
import io
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import nn

from lfrt.core.errors import Error, brief
from lfrt.core.io.atomic import staged
from lfrt.nets.lfttsr.network import LFTTSR
from lfrt.training.live import GeneratedRigs, TrueGeometry
from lfrt.training.objectives import LargerViews, NewViews
from lfrt.training.pair import GeneratedPairs, MatchedPairs
from lfrt.training.patches import Patches
from lfrt.training.recipes import Recipe

STATE_VERSION = 1
# The first and last layers are too narrow to gain from orthogonal steps.
NOT_HIDDEN = ("shallow", "upsample.1", "reconstruct", "head", "hints", "collapse.4", "extractor")


def checked_device(name: str | None) -> str:
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.zeros(1, device=name)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise Error(
            f"PyTorch cannot use the device {name} ({brief(error)}). Choose another."
        ) from error
    return name


class Trainer:
    def __init__(
        self, network: Any, recipe: Recipe, patches: Patches | GeneratedRigs, device: str
    ) -> None:
        self.recipe = recipe
        self.patches = patches
        self.device = torch.device(device)
        self.network = network.to(self.device).train()
        config = network.config
        self.step = 0
        self.epoch_steps = max(1, patches.count // recipe.batch)
        self.total_steps = recipe.total_steps(self.epoch_steps)
        self._objective: NewViews | LargerViews | TrueGeometry | MatchedPairs
        if isinstance(patches, GeneratedPairs):
            self._objective = MatchedPairs(network, recipe, patches, self.total_steps)
        elif isinstance(patches, GeneratedRigs):
            self._objective = TrueGeometry(network, recipe, patches, self.total_steps)
        else:
            kind = LargerViews if isinstance(network, LFTTSR) else NewViews
            self._objective = kind(network, recipe, patches, self.total_steps)
        self._identity = {
            "network": asdict(config),
            "recipe": asdict(recipe),
            "seed": patches.seed,
            "scenes": patches.fingerprint(),
            "starting weights": hashlib.sha256(self._weights()).hexdigest(),
        }

        parameters = dict(self.network.named_parameters())
        hidden = [
            parameters.pop(name)
            for name, weight in list(parameters.items())
            if recipe.muon_rate
            and weight.ndim >= 4
            and not any(part in name for part in NOT_HIDDEN)
        ]
        # Muon takes matrices only, so it steps flat views of the kernels.
        self._matrices = [(weight, weight.detach().flatten(1)) for weight in hidden]
        self._optimisers: list[torch.optim.Optimizer] = [
            torch.optim.Adam(parameters.values(), recipe.learning_rate)
        ]
        if recipe.muon_rate:
            matrices = [matrix for _, matrix in self._matrices]
            self._optimisers.append(torch.optim.Muon(matrices, recipe.muon_rate, weight_decay=0.02))

    def advance(self) -> float:
        """Take one step and return its loss."""
        self.network.zero_grad()
        with torch.backends.cudnn.flags(enabled=True, deterministic=True):
            loss = self._objective.loss(self.step, self.device)
            torch.autograd.backward(loss)
        if not loss.isfinite():
            raise Error(f"Training diverged at step {self.step}. Use a lower --learning-rate.")
        if self.recipe.gradient_limit:
            nn.utils.clip_grad_norm_(self.network.parameters(), self.recipe.gradient_limit)
        for weight, matrix in self._matrices:
            matrix.grad = None if weight.grad is None else weight.grad.flatten(1)
        stage = next(steps for steps in self._objective.stages if self.step in steps)
        factor = self.recipe.rate_factor(self.step - stage.start, len(stage), self.epoch_steps)
        for optimiser in self._optimisers:
            optimiser.param_groups[0]["lr"] = optimiser.defaults["lr"] * factor
            optimiser.step()
        self.step += 1
        return loss.item()

    def _weights(self) -> bytes:
        return save({key: value.contiguous() for key, value in self.network.state_dict().items()})

    def export(self, path: Path) -> None:
        with staged(path, replace=True) as scratch:
            scratch.write_bytes(self._weights())

    def save(self, path: Path) -> None:
        state = {
            "version": STATE_VERSION,
            "identity": self._identity,
            "step": self.step,
            "state_dict": self.network.state_dict(),
            "optimisers": [optimiser.state_dict() for optimiser in self._optimisers],
        }
        with staged(path, replace=True) as scratch:
            torch.save(state, stream := io.BytesIO())  # on a file, a full disk is a RuntimeError
            scratch.write_bytes(stream.getbuffer())

    def resume(self, path: Path) -> None:
        try:
            state: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
            version = state["version"]
            identity = state["identity"]
        except Exception as error:  # torch.load raises whatever a damaged file trips over
            raise Error(
                f"{path} is not a whole training state ({brief(error)}). Train into a new folder."
            ) from error
        if version > STATE_VERSION:
            raise Error(f"{path} was written by a newer lfrt. Upgrade lfrt to resume it.")
        changed = [name for name, value in self._identity.items() if identity[name] != value]
        if changed:
            raise Error(
                f"{path} is from a run that differs in its {' and '.join(changed)}. "
                "Repeat that run's command to resume it, or train into a new folder."
            )
        self.step = state["step"]
        self.network.load_state_dict(state["state_dict"])
        for optimiser, saved in zip(self._optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(saved)
