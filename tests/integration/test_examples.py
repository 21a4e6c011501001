"""The model examples end in an error if fusing changes their results."""

import runpy
from importlib.metadata import distributions
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("script", "arguments", "packages"),
    [
        ("recommender.py", ["--batch", "64", "--steps", "5"], []),
        ("mtcnn_layers.py", [], ["facenet-pytorch"]),
        ("mtcnn_astronaut.py", [], ["facenet-pytorch", "torchvision", "scikit-image"]),
        ("conv_tasnet.py", [], ["torchaudio"]),
    ],
)
def test_example(script, arguments, packages, monkeypatch, capsys):
    if missing := [name for name in packages if not list(distributions(name=name))]:
        pytest.skip(f"needs {', '.join(missing)}")
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr("sys.argv", [script, *arguments])
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", torch.backends.cudnn.allow_tf32)
    runpy.run_path(str(EXAMPLES / script), run_name="__main__")
    assert "ms after" in capsys.readouterr().out
