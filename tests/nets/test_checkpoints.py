import argparse
import os

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from lfrt.catalogue import from_checkpoint
from lfrt.core.errors import Error
from tests.support.networks import tiny_vslfafe

WEIGHTS = tiny_vslfafe().state_dict()


def assert_loads(path, **settings):
    torch.testing.assert_close(
        from_checkpoint(path, **settings).state_dict(), WEIGHTS, rtol=0, atol=0
    )


@pytest.mark.parametrize(
    "content",
    [
        WEIGHTS,
        *({key: WEIGHTS, "epoch": 3} for key in ("state_dict", "model", "params", "params_ema")),
        {"params": tiny_vslfafe(seed=1).state_dict(), "params_ema": WEIGHTS},
        {"model": "a name", "state_dict": {f"module.{k}": v for k, v in WEIGHTS.items()}},
        {f"_orig_mod.{k}": v for k, v in WEIGHTS.items()},
        {
            "model": WEIGHTS,
            "args": argparse.Namespace(lr=1),
            "best": np.float64(3),
            "log": np.ones(2),
        },
    ],
)
def test_bare_or_wrapped(tmp_path, content):
    torch.save(content, tmp_path / "net.pth.tar")
    assert_loads(tmp_path / "net.pth.tar")


def test_safetensors_and_the_old_format(tmp_path):
    save_file(WEIGHTS, tmp_path / "a.bin")
    torch.save(WEIGHTS, tmp_path / "b.pth", _use_new_zipfile_serialization=False)
    assert_loads(tmp_path / "a.bin")
    assert_loads(tmp_path / "b.pth")


class Payload:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.makedirs, (self.path,)


def test_code_runs_only_when_the_file_is_trusted(tmp_path):
    torch.save({"model": WEIGHTS, "config": Payload(tmp_path / "ran")}, tmp_path / "net.pth")
    with pytest.raises(Error, match=r"os\.makedirs.*--trust-checkpoint"):
        from_checkpoint(tmp_path / "net.pth")
    assert not (tmp_path / "ran").exists()
    assert_loads(tmp_path / "net.pth", trusted=True)
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({k: v for k, v in WEIGHTS.items() if k != "shallow.bias"}, "lacks shallow.bias"),
        ({**WEIGHTS, "extra.weight": torch.ones(1)}, "surplus extra.weight"),
        ({**WEIGHTS, "shallow.bias": torch.ones(9)}, "another shape for shallow.bias"),
        ({**WEIGHTS, "shallow.bias": torch.full([4], torch.nan)}, "NaN in shallow.bias"),
        ({"conv.weight": torch.ones(1)}, "FILE.py:NAME"),
        ({"epoch": 3}, "holds no weights"),
    ],
)
def test_wrong_weights_are_named(tmp_path, content, message):
    torch.save(content, tmp_path / "net.pth")
    with pytest.raises(Error, match=message):
        from_checkpoint(tmp_path / "net.pth")


@pytest.mark.parametrize("save", [torch.save, save_file])
@pytest.mark.parametrize("kept", [0, 100, -100])
def test_a_torn_file(tmp_path, save, kept):
    path = tmp_path / "net"
    save(WEIGHTS, path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(Error, match="not a whole checkpoint"):
        from_checkpoint(path)
