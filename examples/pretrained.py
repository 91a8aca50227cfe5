"""Reads and writes a pretrained language model in the files of the Hugging Face Hub."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gpt2
import jax
import jax.numpy as jnp
import llama
import numpy as np
from architecture import Stored, require
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file
from tokenizers import Tokenizer

ARCHITECTURES = {"gpt2": gpt2.architecture, "llama": llama.architecture}
WEIGHTS, PARTS = "model.safetensors", "model-*-of-*.safetensors"  # A large model comes in parts.
# Files that fine-tuning leaves as they are.
UNCHANGED_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
]
# Arrays that some checkpoints hold beside the weights: masks, frequencies, and a tied embedding again.
NOT_WEIGHTS = (".attn.bias", ".attn.masked_bias", ".inv_freq", "lm_head.weight")


class Checkpoint:
    def __init__(self, name: str) -> None:
        """`name` is a folder, or a model on the Hub. What cannot be loaded is an OSError or ValueError."""
        wanted = ["config.json", WEIGHTS, PARTS, *UNCHANGED_FILES]
        self.folder = Path(
            name if Path(name).is_dir() else snapshot_download(name, allow_patterns=wanted)
        )
        try:
            self._config = json.loads((self.folder / "config.json").read_bytes())
        except ValueError as error:
            raise ValueError(f"its config.json cannot be read: {error}") from error
        if (kind := self._config.get("model_type")) not in ARCHITECTURES:
            raise ValueError(f"its model_type is {kind!r}, and not {' or '.join(ARCHITECTURES)}")
        require(self._config, {"quantization_config": [None]})
        self.model, self._stored = ARCHITECTURES[kind](self._config)
        self._find_weights()
        self._tokenizer = self._read_tokenizer()

    def _read_tokenizer(self) -> Tokenizer:
        text = (self.folder / "tokenizer.json").read_text("utf-8-sig")
        try:
            tokenizer = Tokenizer.from_str(text)
        except Exception as error:  # The library raises nothing narrower.
            raise ValueError(f"its tokenizer.json cannot be read: {error}") from error
        # The file may hold the lengths of whatever its tokenizer last did.
        tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile()

    def _find_weights(self) -> None:
        """Finds each weight's file and full name, and checks its shape."""
        if not (paths := list(self.folder.glob(WEIGHTS)) or sorted(self.folder.glob(PARTS))):
            raise ValueError("it has no model.safetensors")
        self._places: dict[str, tuple[Path, str]] = {}
        shapes = {}
        for path in paths:
            try:
                with safe_open(path, "numpy") as file:
                    for full_name in file.keys():  # noqa: SIM118 - it is no dict.
                        name = full_name.removeprefix("transformer.").removeprefix("model.")
                        if name in self._places:
                            raise ValueError(f"{name} is stored twice, once in {path.name}")
                        self._places[name] = path, full_name
                        shapes[name] = tuple(file.get_slice(full_name).get_shape())
            except SafetensorError as error:
                raise ValueError(f"{path.name} cannot be read: {error}") from error

        def check(stored: Stored, weight: jax.ShapeDtypeStruct) -> None:
            expected = weight.shape[::-1] if stored.is_transposed else weight.shape
            if stored.name not in shapes:
                raise ValueError(f"its weights lack {stored.name}")
            if (shape := shapes.pop(stored.name)) != expected:
                raise ValueError(
                    f"{stored.name} has the shape {shape}, but its config.json implies {expected}"
                )

        tokens = jnp.zeros((1, 1), jnp.int32)
        self._map(check, jax.eval_shape(self.model.init, jax.random.key(0), tokens)["params"])
        if unused := [name for name in shapes if not name.endswith(NOT_WEIGHTS)]:
            raise ValueError(f"its weights have {unused[0]}, which its config.json does not imply")

    def _map(self, function: Callable[..., Any], *trees: Any) -> Any:
        return jax.tree.map(function, self._stored, *trees, is_leaf=lambda x: isinstance(x, Stored))

    def tokens(self, text: str) -> np.ndarray:
        ids = np.array(self._tokenizer.encode(text).ids, np.int32)
        if ids.max(initial=0) >= self.model.vocabulary:
            raise ValueError(
                f"The tokenizer gave the id {ids.max()}, but the model's config.json has "
                f"vocab_size = {self.model.vocabulary}"
            )
        return ids

    def weights(self, dtype: Any, place: Callable[[np.ndarray], Any] = jnp.array) -> dict[str, Any]:
        """`place` puts one array on the devices, before the next is read."""

        def read(stored: Stored) -> Any:
            path, full_name = self._places[stored.name]
            # Opened for each array, so that the file's pages never all count as our memory.
            with safe_open(path, "numpy") as file:
                array = file.get_tensor(full_name)
            return place(np.ascontiguousarray(array.T if stored.is_transposed else array, dtype))

        return self._map(read)

    def write(self, folder: Path, weights: Any) -> None:
        """Writes this model with other weights, in float32."""
        arrays = {}

        def add(stored: Stored, weight: Any) -> None:
            array = np.asarray(weight, np.float32)
            arrays[self._places[stored.name][1]] = np.ascontiguousarray(
                array.T if stored.is_transposed else array
            )

        self._map(add, weights)
        folder.mkdir(parents=True, exist_ok=True)
        save_file(arrays, folder / "model.safetensors", metadata={"format": "pt"})
        dtypes = {key: "float32" for key in ("dtype", "torch_dtype") if key in self._config}
        (folder / "config.json").write_text(json.dumps(self._config | dtypes, indent=2))
        for name in UNCHANGED_FILES:
            if (self.folder / name).exists():
                shutil.copyfile(self.folder / name, folder / name)
