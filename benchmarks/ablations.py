"""The paper's four ablations at the size of `vslfafe-small`, each trained alike and scored."""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from lfrt.catalogue import NETWORKS
from lfrt.core.crops import luma_of, truth_of
from lfrt.core.grid import CORNERS_OF_7X7
from lfrt.core.io.files import open_views
from lfrt.core.metrics import mean_psnr
from lfrt.core.scenes.generator import generate
from lfrt.export.frontend.sources import Source
from lfrt.model import Description
from lfrt.training.loop import Trainer
from lfrt.training.patches import Patches
from lfrt.training.recipes import RECIPES
from lfrt.training.starting import initialised

VARIANTS = {
    "whole": {},
    "model1, no angular branch": {"angular_layers": 0},
    "model2, no spatial branch": {"spatial_layers": 0},
    "model3, no attention block": {"attention": False},
    "model4, one angular pattern": {"angular": "single"},
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("scenes", nargs="+", type=Path, help="dense light fields to score on")
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--seeds", type=int, default=2)
options = parser.parse_args()
recipe = replace(RECIPES["quick"], steps=options.steps)
training = {str(i): luma_of(generate((0, i), 96, 96)).astype(np.float16) for i in range(300)}
truths = [luma_of(truth_of(open_views(path), (7, 7))) for path in options.scenes]
for seed in range(options.seeds):
    for name, changes in VARIANTS.items():
        network = initialised(replace(NETWORKS["vslfafe-small"], **changes), seed)
        trainer = Trainer(network, recipe, Patches(training, recipe.patch, seed), "cpu")
        while trainer.step < trainer.total_steps:
            trainer.advance()
        source = Source(name, network.eval(), Description())
        score = np.mean(
            [mean_psnr(source(truth[::6, ::6]), truth, CORNERS_OF_7X7) for truth in truths]
        )
        print(f"seed {seed}  {name:28} {score:.2f} dB", flush=True)
