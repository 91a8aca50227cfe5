"""A round trip through each of the checkpointers that users have."""

import flax.serialization
import orbax.checkpoint as ocp


def through_orbax(saved, target, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "checkpoint", saved)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "checkpoint", target)


def through_flax(saved, target, folder):
    return flax.serialization.from_bytes(target, flax.serialization.to_bytes(saved))
