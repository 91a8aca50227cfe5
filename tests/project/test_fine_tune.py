"""examples/fine_tune.py, on tiny models that are stored as the Hugging Face Hub stores them."""

import json
import re

import h100
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
import tokenizers
from helpers import ROOT, run_python

WIDTH = 64
GPT2 = {"model_type": "gpt2", "vocab_size": 8, "n_embd": WIDTH, "n_layer": 1, "n_head": 2}
GPT2 |= {"n_positions": 16}
LLAMA = {"model_type": "llama", "vocab_size": 8, "hidden_size": WIDTH, "num_hidden_layers": 1}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 2 * WIDTH}
LLAMA |= {"max_position_embeddings": 16}


def gpt2_arrays():
    shapes = {"wte": (8, WIDTH), "wpe": (16, WIDTH), "ln_f": (WIDTH,)}
    shapes |= {"h.0.ln_1": (WIDTH,), "h.0.ln_2": (WIDTH,), "h.0.attn.c_attn": (WIDTH, 3 * WIDTH)}
    shapes |= {"h.0.attn.c_proj": (WIDTH, WIDTH)}
    shapes |= {"h.0.mlp.c_fc": (WIDTH, 4 * WIDTH), "h.0.mlp.c_proj": (4 * WIDTH, WIDTH)}
    biases = {f"{k}.bias": np.zeros(s[-1]) for k, s in shapes.items() if k not in ("wte", "wpe")}
    arrays = drawn(shapes, 0.02) | biases
    arrays["wte.weight"] *= 0  # So the checkpoint's loss is exactly log(8).
    return arrays


def llama_arrays():
    rows = {"self_attn.q": WIDTH, "self_attn.k": 32, "self_attn.v": 32, "self_attn.o": WIDTH}
    rows |= {"mlp.gate": 2 * WIDTH, "mlp.up": 2 * WIDTH}
    block = {f"{name}_proj": (count, WIDTH) for name, count in rows.items()}
    block |= {"mlp.down_proj": (WIDTH, 2 * WIDTH)}
    block |= {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
    shapes = {f"model.layers.0.{name}": shape for name, shape in block.items()}
    shapes |= {"model.embed_tokens": (8, WIDTH), "model.norm": (WIDTH,), "lm_head": (8, WIDTH)}
    return drawn(shapes, 0.1)


def drawn(shapes, spread):
    rng = np.random.default_rng(0)
    return {f"{k}.weight": rng.normal(len(s) == 1, spread, s) for k, s in shapes.items()}


def write_model(folder, config):
    folder.mkdir()
    arrays = gpt2_arrays() if config["model_type"] == "gpt2" else llama_arrays()
    safetensors.numpy.save_file(optax.tree.cast(arrays, "float32"), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    letters = tokenizers.models.BPE({c: i for i, c in enumerate("abcdefg\n")}, [])
    saved = json.loads(tokenizers.Tokenizer(letters).to_str())
    saved["truncation"] = {"direction": "Right", "max_length": 20, "strategy": "LongestFirst"}
    saved["truncation"]["stride"] = 0
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    return folder


def fine_tune(model, *options, devices=1, check=True):
    (text := model.parent / "my text").write_text("abcdefg\r\n" * 20, "utf-8-sig")
    return run_python(
        *(ROOT / "examples" / "fine_tune.py", "--model", model, "--text", text),
        *("--length", 16, "--learning-rate", 0.01, *options),
        check=check,
        JAX_NUM_CPU_DEVICES=str(devices),
    )


def figures(result):
    return {k: float(x) for k, x in re.findall(r"^([a-z][\w ]+?)  +(\S+)$", result.stdout, re.M)}


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    from pretrained import Checkpoint

    return lambda name: Checkpoint(str(name))


@pytest.mark.slow
def test_it_starts_from_the_checkpoint_and_learns(tmp_path):
    model = write_model(tmp_path / "model", GPT2)
    result = fine_tune(model, "--steps", 60, "--precision", "int4-state")
    assert "160 tokens" in result.stdout
    assert figures(result)["first loss"] == pytest.approx(np.log(8), abs=1e-3)
    assert figures(result)["final loss"] < 0.5
    assert 50 < figures(result)["peak in MB"] < 5000


@pytest.mark.slow
def test_merged_adapters_have_the_loss_that_was_trained(tmp_path, load):
    model, output = write_model(tmp_path / "model", LLAMA), tmp_path / "tuned model"
    options = (
        "--lora",
        8,
        "--optimizer",
        "muon",
        "--clip",
        "global",
        "--offload",
        "--output",
        output,
    )
    final = figures(fine_tune(model, "--steps", 80, *options))["final loss"]
    tuned = load(output)
    tokens = tuned.tokens("abcdefg\n" * 3)[None, :17]
    logits = tuned.model.apply({"params": tuned.weights(jnp.float32)}, tokens[:, :-1])
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()
    assert final < 0.5
    assert loss == pytest.approx(final, abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("on_disk", [False, True])
def test_a_run_resumes_mid_window_on_more_devices(on_disk, tmp_path):
    model = write_model(tmp_path / "model", LLAMA)
    options = ["--steps", 3, "--accumulate", 3, "--batch", 4, "--clip", "shares"]
    options += ["--precision", "master", "--offload", tmp_path / "scratch"] if on_disk else []
    fine_tune(model, *options, "--output", tmp_path / "whole")
    options += ["--checkpoints", tmp_path / "saved", "--save-every", 2]
    options += ["--output", tmp_path / "resumed"]
    fine_tune(model, *options, "--stop-after", 4, devices=2)
    changed = ("--precision", "int8-state") if on_disk else ("--seed", 1)
    refusal = fine_tune(model, *options, *changed, check=False).stderr
    assert f"its run had {changed[0]} = " in refusal
    resumed = fine_tune(model, *options, "--model", f"{model}/", devices=4)
    assert "Resuming after batch 4" in resumed.stdout
    start, whole, got = (
        safetensors.numpy.load_file(tmp_path / name / "model.safetensors")
        for name in ("model", "whole", "resumed")
    )
    # The devices sum the gradients in another order. In bfloat16 that changes their rounding.
    for name, want in whole.items():
        moved = np.linalg.norm(want - start[name])
        assert np.linalg.norm(got[name] - want) < (0.02 if on_disk else 1e-3) * moved, name


@pytest.mark.slow
def test_a_run_that_diverges_keeps_its_last_finite_checkpoint(tmp_path):
    model, saved = write_model(tmp_path / "model", LLAMA), tmp_path / "saved"
    options = "--learning-rate", 1e15, "--checkpoints", saved, "--save-every", 1
    result = fine_tune(model, *options, "--output", tmp_path / "tuned", check=False)
    batch = int(re.search(r"not finite at batch (\d+)", result.stderr)[1])
    assert result.returncode == 1
    assert {path.name for path in saved.iterdir()} == {str(batch - 1), "fine_tune.json"}
    assert not any((tmp_path / "tuned").iterdir())


def test_a_folder_of_other_files_is_not_taken_for_checkpoints(tmp_path, load):
    from resuming import Checkpoints

    (tmp_path / "0").mkdir()
    with pytest.raises(ValueError, match="holds other files"):
        Checkpoints(tmp_path, {}, is_state_on_disk=False)


def test_the_written_model_has_the_weights_and_the_chat_template(tmp_path, load):
    model = write_model(tmp_path / "model", LLAMA)
    (model / "model_old.safetensors").write_text("stale")
    (model / "chat_template.jinja").write_text("{{ messages }}")
    checkpoint = load(model)
    checkpoint.write(tmp_path / "tuned", checkpoint.weights(jnp.float32))
    assert (tmp_path / "tuned" / "chat_template.jinja").read_text() == "{{ messages }}"
    np.testing.assert_equal(
        *(
            safetensors.numpy.load_file(tmp_path / x / "model.safetensors")
            for x in ("model", "tuned")
        )
    )


def test_weights_that_the_model_would_drop_are_refused(tmp_path, load):
    weights = write_model(tmp_path / "model", LLAMA) / "model.safetensors"
    arrays = safetensors.numpy.load_file(weights) | {"model.layers.1.mlp.weight": np.ones(2)}
    safetensors.numpy.save_file(arrays, weights)
    with pytest.raises(ValueError, match=r"have layers\.1\.mlp"):
        load(weights.parent)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (GPT2 | {"activation_function": "relu"}, "activation_function = 'relu'"),
        (GPT2 | {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        (GPT2 | {"tie_word_embeddings": False}, "tie_word_embeddings = False"),
        (GPT2 | {"n_inner": 100}, "n_inner = 100"),
        (GPT2 | {"n_layer": 2}, "weights lack h.1"),
        (GPT2 | {"n_positions": 32}, r"wpe.weight has the shape \(16, 64\)"),
        ({"model_type": "gpt2"}, "has no 'n_embd'"),
        (LLAMA | {"rope_parameters": {"rope_type": "llama3"}}, "rope_type = 'llama3'"),
        (LLAMA | {"quantization_config": {"bits": 8}}, "quantization_config = "),
        (LLAMA | {"hidden_size": "64"}, "hidden_size = '64', and not a positive integer"),
        (LLAMA | {"rms_norm_eps": float("nan")}, "rms_norm_eps = nan"),
        (GPT2 | {"n_head": 2.0}, "n_head = 2.0"),
        (LLAMA | {"model_type": "bert"}, "model_type is 'bert'"),
    ],
)
def test_a_model_that_would_be_misread_is_refused(config, message, tmp_path, load):
    with pytest.raises(ValueError, match=message):
        load(write_model(tmp_path / "model", config))


def test_missing_and_damaged_weights_are_named(tmp_path, load):
    weights = write_model(tmp_path / "model", GPT2) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"model\.safetensors cannot be read"):
        load(weights.parent)
    weights.unlink()
    with pytest.raises(ValueError, match=r"has no model\.safetensors"):
        load(weights.parent)


@pytest.mark.slow
def test_smollm2_has_the_loss_that_its_makers_library_gives(load):
    try:
        checkpoint = load("HuggingFaceTB/SmolLM2-135M-Instruct")
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    tokens = checkpoint.tokens("The capital of France is Paris, and that of Italy is Rome.")[None]
    logits = checkpoint.model.apply({"params": checkpoint.weights(jnp.float32)}, tokens[:, :-1])
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()
    assert loss == pytest.approx(2.69667, abs=1e-4)  # From Transformers, in float32.


class TestOnAnH100:
    pytestmark = h100.MARKS

    def test_the_step_keeps_no_wide_copy_of_the_weights(self, load):
        import fine_tune as example
        from llama import Llama

        tx = example.optimizer(example.arguments().parse_args(["--precision", "int4-state"]))
        model = Llama(512, 1024, 6, 16, (8, 8, 128, 2048), 1e4, 1e-5, False, jnp.bfloat16)
        batch = jnp.zeros((1, 17), jnp.int32)
        params = jax.eval_shape(model.init, jax.random.key(0), batch)["params"]
        step = example.compiled_step(model, tx)
        program = h100.compiled(step, params, jax.eval_shape(tx.init, params), None, batch)
        count = sum(leaf.size for leaf in jax.tree.leaves(params))
        assert program.temporary_bytes < 2 * count  # Such copies would take 4 bytes each.
