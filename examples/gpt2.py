"""Loads a pretrained GPT-2 into transformer.py's model."""

import json
from pathlib import Path
from typing import Any

import jax.numpy as jnp
from huggingface_hub import snapshot_download
from safetensors import safe_open
from tokenizers import Tokenizer
from transformer import Transformer

FILES = ["config.json", "model.safetensors", "tokenizer.json"]
# A block's layers: our name for each, and the checkpoint's.
LAYERS = {
    "LayerNorm_0": "ln_1",
    "Dense_0": "attn.c_attn",
    "Dense_1": "attn.c_proj",
    "LayerNorm_1": "ln_2",
    "Dense_2": "mlp.c_fc",
    "Dense_3": "mlp.c_proj",
}


class Checkpoint:
    def __init__(self, name: str) -> None:
        """`name` is a folder, or a model on the Hugging Face Hub."""
        self._folder = Path(
            name if Path(name).is_dir() else snapshot_download(name, allow_patterns=FILES)
        )
        config = json.loads((self._folder / "config.json").read_bytes())
        if config.get("model_type") != "gpt2":
            raise ValueError(f"it is a {config.get('model_type')}, and not a gpt2")
        sizes = ("vocab_size", "n_embd", "n_layer", "n_head", "n_positions")
        self.model = Transformer(
            *(config[size] for size in sizes), epsilon=config.get("layer_norm_epsilon", 1e-5)
        )
        self.tokenizer = Tokenizer.from_str(
            (self._folder / "tokenizer.json").read_text("utf-8-sig")
        ).compile()

    def weights(self, dtype: Any) -> dict[str, Any]:
        with safe_open(self._folder / "model.safetensors", "numpy") as file:
            names = {name.removeprefix("transformer."): name for name in file.keys()}  # noqa: SIM118

        def array(name: str) -> Any:
            # Opened for each array, so that the file's pages never all count as our memory.
            with safe_open(self._folder / "model.safetensors", "numpy") as file:
                return jnp.array(file.get_tensor(names[name]).astype(dtype))

        def layer(name: str) -> dict[str, Any]:
            weight = "scale" if "ln_" in name else "kernel"
            return {weight: array(f"{name}.weight"), "bias": array(f"{name}.bias")}

        return {
            "Embed_0": {"embedding": array("wte.weight")},
            "positions": array("wpe.weight"),
            "LayerNorm_0": layer("ln_f"),
        } | {
            f"Block_{i}": {ours: layer(f"h.{i}.{theirs}") for ours, theirs in LAYERS.items()}
            for i in range(self.model.layers)
        }
