"""The examples, run as a user runs them, but briefly."""

import json
import re

import numpy as np
import optax
import pytest
import safetensors.numpy
import tokenizers
from helpers import ROOT, run_python

pytestmark = pytest.mark.slow

TRAIN_LM = ROOT / "examples" / "train_lm.py"


def final_losses(output):
    return {
        name: float(loss) for name, loss in re.findall(r"^(\S+) +([\d.]+) +[\d. ]+$", output, re.M)
    }


def test_language_model_learns_as_with_optax(tmp_path):
    text, plot = tmp_path / "my text.txt", tmp_path / "loss.png"
    line = "the quick brown fox jumps over the lazy dog, nai\N{COMBINING DIAERESIS}vely.\r\n"
    text.write_text(line * 20, "utf-8-sig")
    output = run_python(
        TRAIN_LM, "--text", text, "--steps", 80, "--width", 32, "--plot", plot
    ).stdout
    losses = final_losses(output)
    assert "240 tokens" in output
    assert losses["jaxopt_kernels"] == pytest.approx(losses["optax"], rel=1e-3)
    assert losses["jaxopt_kernels"] < 2
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("on_disk", [False, True])
def test_language_model_learns_with_8_bit_state_on_two_devices(on_disk, tmp_path):
    arguments = ["--steps", 30, "--width", 32, "--precision", "int8-state", "--fsdp"]
    arguments += ["--offload", tmp_path] * on_disk
    output = run_python(TRAIN_LM, *arguments, JAX_NUM_CPU_DEVICES="2").stdout
    losses = final_losses(output)
    assert losses["jaxopt_kernels"] == pytest.approx(losses["optax"], rel=0.01)
    assert float(re.search(r"^jaxopt_kernels .* (\S+)$", output, re.M)[1]) < 5  # Bytes a parameter.


def test_language_model_learns_with_its_state_on_disk(tmp_path):
    output = run_python(
        TRAIN_LM, "--steps", 10, "--width", 128, "--offload", tmp_path, "--optimizer", "adabelief"
    ).stdout
    losses = final_losses(output)
    assert losses["jaxopt_kernels"] == pytest.approx(losses["optax"], rel=1e-3)
    assert float(re.search(r"saved (\S+) MB", output)[1]) > 4
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("content", "message"), [("é".encode("utf-16"), "as UTF-8"), (b"too short", "needs 65")]
)
def test_language_model_explains_a_bad_text(content, message, tmp_path):
    (tmp_path / "text").write_bytes(content)
    assert message in run_python(TRAIN_LM, "--text", tmp_path / "text", check=False).stderr


def test_recommender_beats_the_mean():
    result = run_python(ROOT / "examples" / "train_recommender.py", "--steps", 200)
    assert final_losses(result.stdout)["jaxopt_kernels"] < 0.93
    assert "DenseGradientWarning" not in result.stderr


@pytest.mark.parametrize("options", [["int4-state"], ["master", "--offload", "state"]])
def test_fine_tuning_starts_from_the_checkpoint_and_learns(options, tmp_path):
    rng, width = np.random.default_rng(0), 64
    shapes = {"wte": (8, width), "wpe": (16, width), "ln_f": (width,)}
    shapes |= {"h.0.ln_1": (width,), "h.0.ln_2": (width,), "h.0.attn.c_attn": (width, 3 * width)}
    shapes |= {"h.0.attn.c_proj": (width, width)}
    shapes |= {"h.0.mlp.c_fc": (width, 4 * width), "h.0.mlp.c_proj": (4 * width, width)}
    arrays = {f"{k}.weight": rng.normal(len(s) == 1, 0.02, s) for k, s in shapes.items()}
    arrays |= {f"{k}.bias": np.zeros(s[-1]) for k, s in shapes.items()}
    arrays["wte.weight"] *= 0  # So the checkpoint's loss is exactly log(8).
    safetensors.numpy.save_file(optax.tree.cast(arrays, "float32"), tmp_path / "model.safetensors")
    config = {"vocab_size": 8, "n_embd": width, "n_layer": 1, "n_head": 2, "n_positions": 16}
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "gpt2"}))
    letters = tokenizers.models.BPE({c: i for i, c in enumerate("abcdefg\n")}, [])
    tokenizers.Tokenizer(letters).save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "text").write_text("abcdefg\r\n" * 20, "utf-8-sig")
    options = [tmp_path / own if own == "state" else own for own in options]
    output = run_python(
        *(ROOT / "examples" / "fine_tune.py", "--model", tmp_path, "--text", tmp_path / "text"),
        *("--length", 16, "--steps", 60, "--learning-rate", 0.01, "--precision", *options),
    ).stdout
    figures = {k: float(x) for k, x in re.findall(r"^([a-z][\w ]+?)  +(\S+)$", output, re.M)}
    assert "160 tokens" in output
    assert figures["first loss"] == pytest.approx(np.log(8), abs=1e-3)
    assert figures["final loss"] < 0.5
    assert 50 < figures["peak in MB"] < 5000
