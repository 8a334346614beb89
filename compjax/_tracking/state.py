"""The state of a compjax transformation, and how to find it in an optax state."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from compjax._jaxpr.marker import Marker
from compjax._markers.kinds import Kind
from compjax._tracking import rate
from compjax._tracking.estimates import Estimate, Estimates
from compjax._tracking.packing import Packed, pack, unpack
from compjax._tracking.table import Table


class Shared(NamedTuple):
    """What the markers have in common.

    Attributes:
        tuner: The state of the self-tuning rate. Its rows are `in_key_order`.
        last_rates: Each marker's latest rate, in that order, for `summary`.
        unit: The loss scale at which adjoints are kept, or 0 before the first step.
    """

    tuner: rate.Tuner
    last_rates: jax.Array
    unit: jax.Array


_SHARED = jax.tree.structure(Shared._make([rate.Tuner._make(range(4)), 0, 0]))


class CompositionalState(NamedTuple):
    """The state of `compositional_grad` and of `gradient_estimator`.

    Attributes:
        estimates: One `Estimate` for each marker, in the order of tracing.
        packed: What they have in common: see `Shared`. Internal.
        counters: The array behind `steps`, `skipped`, `withheld` and `started`.
        loss: The last loss. Only the transformation fills it in.
        aux: The last auxiliary output. Only the transformation fills it in.
    """

    estimates: Estimates
    packed: Packed
    counters: jax.Array
    loss: Any = None
    aux: Any = None

    @property
    def steps(self) -> jax.Array:
        """The number of steps so far."""
        return self.counters[..., 0]

    @property
    def skipped(self) -> jax.Array:
        """The number of steps that overflowed, or had a statistic not finite."""
        return self.counters[..., 1]

    @property
    def withheld(self) -> jax.Array:
        """The number of gradients replaced by zeros, for want of a derivative at 0."""
        return self.counters[..., 2]

    @property
    def started(self) -> jax.Array:
        """Whether a gradient has been passed on."""
        return self.counters[..., 3] > 0

    @property
    def shared(self) -> Shared:
        """The unpacked form of ``packed``."""
        return unpack(self.packed, _SHARED)

    @property
    def tables(self) -> tuple[Table, ...]:
        """The memory of each marker with ``index=``, and its count of bad ids."""
        return tuple(e.tracker for e in self.estimates if e.marker.size is not None)


def in_key_order(markers: Iterable[Marker[Kind]]) -> list[Marker[Kind]]:
    """An order that does not depend on that of the loss's lines."""
    return sorted(markers, key=lambda marker: marker.key)


def init_state(markers: Sequence[Marker[Kind]]) -> CompositionalState:
    """The state before any data. No array is empty, as Orbax would refuse it."""
    shared = Shared(
        tuner=rate.init(sum(math.prod(marker.loops) for marker in markers) or 1),
        last_rates=jnp.zeros(len(markers) or 1, jnp.float32),
        unit=jnp.zeros((), jnp.float32),
    )
    return CompositionalState(
        estimates=Estimates({marker.key: Estimate.init(marker) for marker in markers}),
        packed=pack(shared),
        counters=jnp.zeros(4, jnp.int32),
    )


def count(counters: jax.Array, skipped: Any, withheld: Any, passed: Any) -> jax.Array:
    """`CompositionalState.counters` after a step. They stop short of overflowing."""
    events = jnp.stack([np.True_, skipped, withheld, passed])
    limits = np.array([2**31 - 1] * 3 + [1], np.int32)
    return counters + (events & (counters < limits)).astype(np.int32)


def is_state(node: Any) -> bool:
    """Whether a node of a pytree is a `CompositionalState`."""
    return isinstance(node, CompositionalState)


def find_state(opt_state: Any) -> CompositionalState:
    """Returns the `CompositionalState` inside an optax state, or any other pytree.

    Raises:
        ValueError: If there is not exactly one.
    """
    found = list(filter(is_state, jax.tree.leaves(opt_state, is_leaf=is_state)))
    if not found:
        raise ValueError(
            f"There is no CompositionalState in this {type(opt_state).__name__}. Pass "
            "the result of `init`, from a compjax transformation or estimator. For a "
            "checkpoint, pass compjax.restore(saved, that result)."
        )
    if len(found) > 1:
        raise ValueError(
            f"There are {len(found)} CompositionalStates in this state. Pass the part "
            "of it that holds the one you mean."
        )
    return found[0]


def replace_state[T](opt_state: T, state: CompositionalState) -> T:
    """Returns ``opt_state`` with ``state`` in place of its `CompositionalState`."""
    return jax.tree.map(
        lambda node: state if is_state(node) else node, opt_state, is_leaf=is_state
    )
