"""The 4x pipeline: its speed beside literal PyTorch, and what each part is worth."""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import torch

import lfrt
from lfrt.catalogue import Spec, open_source
from lfrt.core.crops import luma_of, truth_of
from lfrt.core.io.files import open_views
from lfrt.evaluation import timing
from lfrt.evaluation.scoring import Trial

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--time", nargs="*", default=[], help="each as BUNDLE:BACKEND:PRECISION")
parser.add_argument("--score", nargs="*", default=[], type=Path, help="dense light fields")
parser.add_argument("--bundles", nargs="*", default=[], help="to score, each as BUNDLE:PRECISION")
options = parser.parse_args()
source = open_source(Spec("lfttsr-small"))

if options.time:
    frame = np.random.default_rng(0).integers(256, size=(7, 7, 128, 128, 3), dtype=np.uint8)
    baseline = np.median(timing.milliseconds(partial(source, luma_of(frame)), 0, least=3))
    print(f"literal PyTorch, on luma: {baseline / 1000:.2f} s", flush=True)
for run in options.time:
    model, backend, precision = run.rsplit(":", 2)
    with lfrt.load(model, backend=backend, device="cpu", precision=precision) as engine:
        engine.warm_up((128, 128))
        ours = np.median(timing.milliseconds(partial(engine, frame), 5))
    print(f"{run}: {ours / 1000:.2f} s, {baseline / ours:.2f}x", flush=True)


@torch.no_grad()
def with_and_without_reference(given):
    network, views = source.network, torch.tensor(given).flatten(0, 1)[:, None]
    reference = network.reference(views)
    for label, used in (("", reference), (", blanked", torch.full_like(reference, 0.5))):
        drafts = torch.cat([network.draft(view, used) for view in views.split(1)])
        yield f"TTSR alone{label}", drafts.numpy().reshape(7, 7, *drafts.shape[2:])
        yield f"whole{label}", network.refined(drafts).numpy().reshape(7, 7, *drafts.shape[2:])


for path in options.score:
    trial = Trial.of(truth_of(open_views(path), (7, 7)), source.description, path)
    scores = {name: trial.psnr(views) for name, views in with_and_without_reference(trial.given)}
    for run in options.bundles:
        model, precision = run.rsplit(":", 1)
        with lfrt.load(model, precision=precision) as engine:
            scores[run] = trial.psnr(engine(trial.given))
    print(path.name, *(f"{name}: {score:.3f};" for name, score in scores.items()), flush=True)
