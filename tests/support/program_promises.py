"""Which drawn programs the manual says are handled, so that they may neither warn nor raise."""

from program_optimizers import GUARDS, MODES, SCALINGS_AFTER
from program_statements import (
    Add,
    AddToOthers,
    Overwrite,
    Scale,
    Try,
    Update,
    reads_new_state,
    reads_updates,
)


def must_be_quiet(program):
    if not MODES[program.mode].has_whole_steps:
        return True
    statements, enclosures = program.statements, program.enclosures
    first, last = (next(i for i, x in enumerate(statements) if type(x) is k) for k in (Update, Add))
    add, between = statements[last], statements[first + 1 : last]
    # These have a boundary that the updates may cross on their way to the sum.
    splitting = [x for x in enclosures if first < x.start <= last or first < x.stop <= last]
    if (
        any(own.kind == "vmap" for own in enclosures)
        or any(own.mapped != "nothing" for own in splitting)
        or any(isinstance(own, Try | AddToOthers) for own in statements)
        or any(isinstance(own, Overwrite) and own.container == "updates" for own in between)
        or not _is_plain_sum(add, is_in_same_trace=not splitting)
    ):
        return False
    scales = [own for own in between if isinstance(own, Scale)]
    if not scales and SCALINGS_AFTER.isdisjoint(program.optimizer.wrappers):
        return True
    others = [own for own in between if not isinstance(own, Scale)]
    return (
        not splitting
        and add.spelling != "jnp.add"
        and not any(reads_updates(own) or reads_new_state(own) for own in others)
        and not any(own.spelling in ("jnp.multiply", "lax.mul") for own in scales)
        and not any(own.mapped == "factors" for own in enclosures)
        and _can_fold(program.optimizer, is_scaled_outside=bool(scales))
    )


def _is_plain_sum(add, is_in_same_trace):
    if add.times > 1 or add.spelling == "p - (-u)":
        return False
    return add.casts_back or (is_in_same_trace and add.spelling != "jnp.add")


def _can_fold(optimizer, is_scaled_outside):
    if optimizer.recipe == "rmsprop with momentum" and not optimizer.is_fused:
        return False  # Its momentum holds the learning rate.
    # These wrappers read the updates or the new state, so a scaling must come before them.
    wrappers = optimizer.wrappers
    readers = [i for i, own in enumerate(wrappers) if own in GUARDS | {"params_ema"}]
    return not readers or (
        not is_scaled_outside and SCALINGS_AFTER.isdisjoint(wrappers[readers[0] :])
    )
