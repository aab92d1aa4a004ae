"""How a network is trained."""

from dataclasses import dataclass, replace
from typing import Literal, Self


@dataclass(frozen=True)
class Recipe:
    """The defaults are the paper's: L1, Adam at 2e-4, times 0.65 every 10 of 40 epochs."""

    batch: int = 4
    patch: int = 64
    # "rms" is each patch's own. "root" is its square root, nearer to PSNR: easy patches count too.
    loss: Literal["l1", "charbonnier", "rms", "root"] = "l1"
    learning_rate: float = 2e-4
    schedule: Literal["step", "linear"] = "step"
    epochs: int = 40
    steps: int | None = None  # replaces `epochs`
    # When set, the hidden layers' matrices take orthogonalised (Muon) steps at this rate.
    muon_rate: float | None = None
    bfloat16: bool = False
    views: int = 3  # for each patch, of a network that makes only those asked for
    gradient_limit: float | None = None

    def total_steps(self, epoch_steps: int) -> int:
        return self.steps or self.epochs * epoch_steps

    def at_rate(self, rate: float) -> Self:
        """Muon's rate keeps its proportion."""
        muon_rate = self.muon_rate and self.muon_rate * rate / self.learning_rate
        return replace(self, learning_rate=rate, muon_rate=muon_rate)

    def rate_factor(self, step: int, total: int, epoch_steps: int) -> float:
        if self.schedule == "step":
            return 0.65 ** (step // (10 * epoch_steps))
        return min((step + 1) / min(50, total), 1, (total - step) / (0.7 * total))


# What a small network needs to converge in twenty minutes on one core.
QUICK = Recipe(
    patch=40,
    loss="rms",
    learning_rate=1e-3,
    schedule="linear",
    steps=8000,
    muon_rate=0.01,
    bfloat16=True,
)
GUIDED = replace(
    QUICK, patch=64, loss="root", steps=22_000, muon_rate=0.002, views=2, gradient_limit=0.05
)
RECIPES = {
    "paper": Recipe(),
    "quick": QUICK,
    "guided": GUIDED,
    "live": replace(GUIDED, batch=3, steps=24_000, muon_rate=0.004),
    "pair": replace(GUIDED, batch=3, steps=5000, muon_rate=0.004),
    "fine-tune": replace(GUIDED, steps=1000).at_rate(2e-4),
    # The second paper gives no recipe, so this follows the blending module that it cites.
    "lfttsr": Recipe(
        batch=1, patch=96, loss="charbonnier", learning_rate=1e-4, schedule="linear", epochs=1000
    ),
    "lfttsr-small": replace(QUICK, patch=64, steps=34_000, muon_rate=0.005, views=8),
}
