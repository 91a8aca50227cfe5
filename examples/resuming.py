"""A run's checkpoints: Orbax's, and beside them a file for an optimizer's state that is on disk."""

import json
import shutil
from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp

import jaxopt_kernels as jk


class Checkpoints:
    def __init__(self, folder: Path, settings: dict[str, Any], is_state_on_disk: bool) -> None:
        """`settings` are whatever decides the run's result. To resume with others is a ValueError.

        Orbax would not notice: it even casts saved arrays to other dtypes without a word. `folder`
        must exist.
        """
        self._folder, self._is_state_on_disk = folder.resolve(), is_state_on_disk
        settings = settings | {"state on disk": is_state_on_disk}
        settings_file = self._folder / "fine_tune.json"
        # Orbax would take any folder with a number for a name as a checkpoint, and delete it.
        if not settings_file.exists() and any(self._folder.iterdir()):
            raise ValueError("it holds other files, so give a new folder")
        # A save ends before the next step donates the arrays, and before older files are deleted.
        options = ocp.CheckpointManagerOptions(max_to_keep=1, enable_async_checkpointing=False)
        self._manager = ocp.CheckpointManager(self._folder, options=options)
        self.batches_done = self._manager.latest_step() or 0
        if not self.batches_done:
            settings_file.write_text(json.dumps(settings, indent=2))
        saved = json.loads(settings_file.read_bytes())
        for name, value in settings.items():
            if saved.get(name) != value:
                raise ValueError(f"its run had {name} = {saved.get(name)}, and not {value}")

    def _restored(self, **items: Any) -> Any:
        return self._manager.restore(self.batches_done, args=ocp.args.Composite(**items))

    def _state_file(self, batches_done: int) -> Path:
        return self._folder / "states" / str(batches_done) / "state.jk"

    def restore(self, params: Any, state: Any) -> tuple[Any, Any]:
        """The saved arrays, placed on the devices as these fresh ones are."""
        params = self._restored(params=ocp.args.StandardRestore(params)).params
        if self._is_state_on_disk:
            return params, jk.restore_offloaded(self._state_file(self.batches_done), state)
        return params, self._restored(state=ocp.args.StandardRestore(state)).state

    def save(self, batches_done: int, params: Any, state: Any) -> None:
        """Orbax's part comes last, so a checkpoint that it lists is whole."""
        items = {"params": ocp.args.StandardSave(params)}
        if self._is_state_on_disk:
            self._state_file(batches_done).parent.mkdir(parents=True, exist_ok=True)
            jk.save_offloaded(self._state_file(batches_done), state)
        else:
            items["state"] = ocp.args.StandardSave(state)
        self._manager.save(batches_done, args=ocp.args.Composite(**items))
        if self._is_state_on_disk and self.batches_done:
            shutil.rmtree(self._state_file(self.batches_done).parent)
        self.batches_done = batches_done
