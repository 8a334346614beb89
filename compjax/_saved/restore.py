"""Carries a saved state over into a fresh one."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from compjax._markers.kinds import spread
from compjax._saved import format1
from compjax._saved.plain import Path, Plain, spelled, to_plain
from compjax._tracking.estimates import Estimate, Estimates
from compjax._tracking.packing import Packed, pack, unpack
from compjax._tracking.state import CompositionalState, is_state


def restore[T](saved: Any, like: T) -> T:
    """Returns ``like`` with all that ``saved`` holds carried over, by key.

    Use it for a checkpoint from an earlier release, after an edit to the loss, and to
    freeze or unfreeze layers in mid-run. A marker that is new starts afresh, and one
    that is gone is dropped. A table may have grown. Arrays outside the
    `CompositionalState`, such as Adam's moments, are carried over by their paths.

    Args:
        saved: A state, or the plain tree that Orbax or
            `flax.serialization.msgpack_restore` gives without a target.
        like: A state fresh from ``init``. Either may be a whole optax state, a
            `TrainState`, or any other pytree that holds one.

    Raises:
        ValueError: If something saved has another kind or shape than in ``like``.

    Examples:
        >>> def before(w, x):
        ...     return compjax.mean(w * x, name="level") ** 2
        >>> def after(w, x):
        ...     return compjax.logmeanexp(w * x) + before(w, x)
        >>> x, old = jnp.array([1.0, 2.0, 3.0, 6.0]), compjax.gradient_estimator(before)
        >>> _, _, saved = old.value_and_grad(1.0, x, old.init(1.0, x))
        >>> like = compjax.gradient_estimator(after).init(1.0, x)
        >>> state = compjax.restore(saved, like)
        >>> print(*(estimate.value for estimate in state.estimates))
        0.0 3.0
    """
    states, arrays = _split(to_plain(saved))
    leaves, structure = jax.tree.flatten_with_path(like, is_leaf=is_state)
    nodes = [(_path(keys), node) for keys, node in leaves]
    targets = [path for path, node in nodes if is_state(node)]
    if len(states) == len(targets) == 1:
        states = dict(zip(targets, states.values(), strict=True))
    if states.keys().isdisjoint(targets):
        raise ValueError(
            f"`saved` has compjax states at {sorted(states)}, and `like` has them at "
            f"{targets}. Pass the checkpoint first and the result of `init` second. If "
            "they hold several, restore them one by one."
        )
    others = [path for path, node in nodes if not is_state(node)]
    if arrays and others and arrays.keys().isdisjoint(others):
        raise ValueError(
            f"No array of `saved`, such as {_label(min(arrays))}, has a place in "
            f"`like`, which has {_label(others[0])}. Pass the same part of each. To "
            "restore the estimates alone, pass only compjax's state as `saved`."
        )

    def carry(path: Path, node: Any) -> Any:
        if is_state(node):
            return _state(states[path], node) if path in states else node
        return _array(arrays[path], node, _label(path)) if path in arrays else node

    return jax.tree.unflatten(structure, [carry(*pair) for pair in nodes])


def _path(keys: Any) -> Path:
    """A path as any checkpointer spells it. Some add an NNX variable's ``value``."""
    path = spelled(keys)
    return path[:-1] if path[-1:] == ("value",) else path


def _label(path: Path) -> str:
    return repr("/".join(path))


def _split(tree: Plain) -> tuple[dict[Path, Any], dict[Path, Any]]:
    """The compjax states in a plain tree, and its other leaves."""

    def holds_state(node: Any) -> bool:
        fields = {"packed", "counters"}, {"anchor", "withheld"}  # Now, and in format 1.
        return isinstance(node, dict) and any(x <= node.keys() for x in fields)

    found = {_path(k): x for k, x in jax.tree.leaves_with_path(tree, holds_state)}
    states = {path: x for path, x in found.items() if holds_state(x)}
    return states, {path: x for path, x in found.items() if path not in states}


def _check_shape(saved: Any, like: Any, label: str) -> None:
    if jnp.shape(saved) != like.shape:
        raise ValueError(
            f"{label} was saved with shape {jnp.shape(saved)}, but now has shape "
            f"{like.shape}. To start it afresh, give it another name."
        )


def _array(saved: Any, like: Any, label: str) -> Any:
    """``saved`` with the type and the placement of ``like``."""
    if not isinstance(like, jax.Array | jax.ShapeDtypeStruct | np.ndarray):
        return saved
    _check_shape(saved, like, label)
    array = jnp.array(saved, like.dtype)  # A copy, which a step may donate.
    if isinstance(like, jax.Array) and like.committed:
        return jax.device_put(array, like.sharding)
    return array


def _carry[T](saved: Plain, like: T, label: str, strict: bool = True) -> T:
    """Each array that fits. One that does not is an error, if ``strict``."""
    arrays = {_path(keys): x for keys, x in jax.tree.leaves_with_path(saved)}

    def carry(keys: Any, leaf: Any) -> Any:
        found = arrays.get(_path(keys))
        if found is None or not (strict or jnp.shape(found) == jnp.shape(leaf)):
            return leaf
        return _array(found, leaf, label)

    return jax.tree.map_with_path(carry, like)


def _state(saved: Any, like: CompositionalState) -> CompositionalState:
    if "anchor" in saved:
        saved = format1.upgrade(saved, like)
    lanes = jax.tree.leaves(like.counters)[0].ndim - 1
    found = saved.get("estimates", {})
    estimates = {
        key: _estimate(found[key], estimate, lanes) if key in found else estimate
        for key, estimate in like.estimates.by_key.items()
    }
    fresh = optax.tree.zeros_like(like.shared)
    shared = unpack(saved["packed"], jax.tree.structure(fresh))
    if found.keys() != estimates.keys():  # Its rows are those of other markers.
        tuner = shared.tuner._replace(trend=None, rms=None)
        shared = shared._replace(tuner=tuner, last_rates=None)
    packed = pack(_carry(shared, fresh, "The state", strict=False), lanes)
    rest = saved | {"estimates": None, "packed": packed}
    state = _carry(rest, like, "The state", strict=False)
    return state._replace(estimates=Estimates(estimates))


def _estimate(saved: Mapping[str, Packed], like: Estimate, lanes: int) -> Estimate:
    marker, fresh, ((label, packed),) = like.marker, like.tracker, saved.items()
    if label != marker.label:
        raise ValueError(
            f"The {marker} was saved as a {label}. To start it afresh, give it another "
            "name."
        )
    tracker, label = unpack(packed, jax.tree.structure(fresh)), f"The {marker}"
    if marker.size is not None:
        rows = tracker.value, tracker.memory
        grown = functools.partial(_grown, marker.size, lanes + len(marker.loops))
        value, memory = jax.tree.map(grown, rows)
        tracker = tracker._replace(value=value, memory=memory)
    for pair in zip(tracker.value, fresh.value, strict=True):
        _check_shape(*pair, label)
    if marker.size is None:
        counts = jax.tree.map(_counts, tracker.counts, fresh.counts)
        tracker = tracker._replace(counts=counts)
    packed = pack(optax.tree.cast_like(tracker, fresh), lanes)
    return Estimate(marker, _carry(packed, like.packed, label))


def _grown(size: int, axis: int, saved: Any) -> Any:
    """A table's array with unvisited rows at its end, if it has fewer than ``size``."""
    widths = [(0, max(size - n, 0) * (i == axis)) for i, n in enumerate(saved.shape)]
    return np.pad(saved, widths) if np.any(widths) else saved


def _counts(saved: Any, like: Any) -> jax.Array:
    """Counts for a marker that may have gained or lost a mask."""
    saved = jnp.max(saved, tuple(range(like.ndim, jnp.ndim(saved))))
    return jnp.broadcast_to(spread(saved, like), like.shape)
