"""Fits a pretrained GPT-2 to transformer.py's model."""

from collections.abc import Mapping
from typing import Any

from architecture import Architecture, Stored, number, require
from transformer import Transformer

# A block's layers: our name for each, and the checkpoint's.
LAYERS = {
    "LayerNorm_0": "ln_1",
    "Dense_0": "attn.c_attn",
    "Dense_1": "attn.c_proj",
    "LayerNorm_1": "ln_2",
    "Dense_2": "mlp.c_fc",
    "Dense_3": "mlp.c_proj",
}


def architecture(config: Mapping[str, Any]) -> Architecture:
    supported = {
        "activation_function": ["gelu_new", "gelu_fast", "gelu_pytorch_tanh"],  # All one formula.
        "n_inner": [None, 4 * number(config, "n_embd")],
        "scale_attn_weights": [True],
        "scale_attn_by_inverse_layer_idx": [False],
        "add_cross_attention": [False],
        "tie_word_embeddings": [True],  # Otherwise it has an `lm_head` of its own.
    }
    require(config, supported)
    names = "vocab_size", "n_embd", "n_layer", "n_head", "n_positions"
    sizes = (number(config, name) for name in names)
    model = Transformer(*sizes, epsilon=number(config, "layer_norm_epsilon", 1e-5))

    def layer(name: str) -> dict[str, Stored]:
        weight = "scale" if "ln_" in name else "kernel"
        return {weight: Stored(f"{name}.weight"), "bias": Stored(f"{name}.bias")}

    blocks = {
        f"Block_{i}": {ours: layer(f"h.{i}.{theirs}") for ours, theirs in LAYERS.items()}
        for i in range(model.layers)
    }
    others = {
        "Embed_0": {"embedding": Stored("wte.weight")},
        "positions": Stored("wpe.weight"),
        "LayerNorm_0": layer("ln_f"),
    }
    return Architecture(model, blocks | others)
