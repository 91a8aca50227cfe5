"""One run in each framework's own way, behind one interface.

`gradients_of` takes a dictionary of the parameters and a batch, and returns one of gradients.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from flax.training.train_state import TrainState

import jaxopt_kernels as jk


class Plain:
    takes_none = True

    def __init__(self, tx, params, gradients_of, jit):
        def step(params, state, batch):
            updates, state = tx.update(gradients_of(params, batch), state, params)
            return jk.apply_updates(params, updates), state

        self.params, self.state = params, tx.init(params)
        self._step = jax.jit(step, donate_argnums=(0, 1)) if jit else step

    def step(self, batch):
        self.params, self.state = self._step(self.params, self.state, batch)


class Linen:
    takes_none = False

    def __init__(self, tx, params, gradients_of, jit):
        def step(train_state, batch):
            return train_state.apply_gradients(grads=gradients_of(train_state.params, batch))

        self._train_state = TrainState.create(apply_fn=None, params=params, tx=tx)
        self.params, self.state = params, self._train_state.opt_state
        self._step = jax.jit(step, donate_argnums=0) if jit else step

    def step(self, batch):
        new = self._step(self._train_state.replace(params=self.params, opt_state=self.state), batch)
        self.params, self.state = new.params, new.opt_state


class Nnx:
    takes_none = False

    def __init__(self, tx, params, gradients_of, jit):
        from flax import nnx  # Only here: see the fixture in conftest.py.

        def step(model, optimizer, batch):
            own = nnx.state(model)
            gradients = gradients_of({name: own[name][...] for name in own}, batch)
            optimizer.update(model, jax.tree.map_with_path(lambda p, _: gradients[p[0].key], own))

        self._model = nnx.Dict({name: nnx.Param(x) for name, x in params.items()})
        self._optimizer = nnx.Optimizer(self._model, tx, wrt=nnx.Param)
        self.params, self.state = nnx.state(self._model), self._optimizer.opt_state
        self._step = nnx.jit(step, donate_argnums=(0, 1)) if jit else step
        self._params_of = nnx.state

    def step(self, batch):
        self._optimizer.opt_state = self.state
        self._step(self._model, self._optimizer, batch)
        self.params, self.state = self._params_of(self._model), self._optimizer.opt_state


class _Module(eqx.Module):
    head: jax.Array
    table: jax.Array
    buffer: jax.Array
    activation: object


class Equinox:
    takes_none = True

    def __init__(self, tx, params, gradients_of, jit):
        def step(batch, model, state):
            gradients = gradients_of({"head": model.head, "table": model.table}, batch)
            gradients = _Module(**gradients, buffer=None, activation=None)
            updates, state = tx.update(gradients, state, eqx.filter(model, eqx.is_array))
            return jk.apply_updates(model, updates), state

        self._model = _Module(**params, buffer=jnp.arange(3), activation=jnp.tanh)
        self.state = tx.init(self.params)
        self._step = eqx.filter_jit(step, donate="all-except-first") if jit else step

    @property
    def params(self):
        return eqx.filter(self._model, eqx.is_array)

    def step(self, batch):
        self._model, self.state = self._step(batch, self._model, self.state)


FRAMEWORKS = {"plain": Plain, "linen": Linen, "nnx": Nnx, "equinox": Equinox}
