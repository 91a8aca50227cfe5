"""The examples, run as a user runs them, but briefly."""

import re

import pytest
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
