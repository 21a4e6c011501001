import json

import pytest
import torch

from ops.bench import model_zoo, models

pytestmark = pytest.mark.filterwarnings("ignore:ops.enable")

# What makes each transformer small enough for a test.
SMALL = {
    "Bert": {"num_hidden_layers": 1, "vocab_size": 99, "hidden_size": 24, "intermediate_size": 8},
    "GPT2": {"n_layer": 1, "n_embd": 24, "vocab_size": 999},
    "Llama": {"num_hidden_layers": 1, "vocab_size": 999, "hidden_size": 64, "intermediate_size": 8},
    "ViT": {"num_hidden_layers": 1, "hidden_size": 24, "intermediate_size": 8},
    "Whisper": {"encoder_layers": 1, "d_model": 4, "encoder_attention_heads": 1, "encoder_ffn_dim": 8},
}


@pytest.mark.parametrize("name", model_zoo.PRODUCT_BOUND)
def test_each_model_is_accurate_and_has_gradients_that_span_decades(name, monkeypatch):
    pytest.importorskip("transformers")
    build = model_zoo._transformer
    monkeypatch.setattr(model_zoo, "_transformer", lambda *names, **sizes: build(*names, **sizes | SMALL[names[1]]))
    trial = models.Trial(name, torch.device("cpu"), batch=64 if name in ("dlrm", "nerf") else 1)
    assert all(0 < errors["both"] < 1e-4 for errors in trial.errors(["both"]).values())
    out = models._output(trial.model, trial.inputs)
    start, gradient = trial.loss(out, trial.inputs[0])
    sizes = torch.autograd.grad(start, out, gradient)[0].abs()
    assert sizes.max() > 1e5 * sizes.quantile(0.05)


def test_the_command(tmp_path, capsys):
    arguments = ["pinn", "--batch", "4", "--rounds", "1", "--device", "cpu", "--json", str(tmp_path / "models.json")]
    arguments += ["--chart", str(tmp_path / "models.svg")]
    assert models.main(arguments) == 0 and capsys.readouterr().out.count("pinn") == 2
    assert "pinn" in (tmp_path / "models.svg").read_text()
    times = json.loads((tmp_path / "models.json").read_text())["models"]["pinn"]["milliseconds"]
    assert all(times[mode][name] > 0 for mode in models.MODES for name in models.CONTENDERS)
    with pytest.raises(SystemExit):
        models.main(["resnet"])
    assert "unknown model 'resnet'" in capsys.readouterr().err
