"""The tuple of running estimates, which a checkpoint files by key."""

import dataclasses
import functools
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn, Self

import jax

from compjax._jaxpr.marker import Marker
from compjax._jaxpr.primitive import Parts
from compjax._markers.kinds import Kind
from compjax._tracking.average import Average
from compjax._tracking.packing import Packed, pack, unpack
from compjax._tracking.table import Table


def _fresh(marker: Marker[Kind]) -> Any:
    return (Average if marker.size is None else Table).init(marker)


@functools.cache
def _structure(marker: Marker[Kind]) -> Any:
    return jax.tree.structure(jax.eval_shape(lambda: _fresh(marker)))


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True)
class Estimate:
    """The running estimate of one marker's full-data statistic.

    Attributes:
        marker: What it is an estimate of. Static, and internal.
        packed: Its arrays, filed under the marker's kind. Internal.
    """

    marker: Marker[Kind]
    packed: Packed

    @classmethod
    def init(cls, marker: Marker[Kind]) -> Self:
        """The estimate of a marker that has seen nothing."""
        if any(0 in shape for shape in marker.shapes):
            raise ValueError(
                f"The {marker} has the empty shape {marker.shapes[0]}, so there is "
                "nothing to track. Remove the marker, or give it an input with entries."
            )
        return cls(lasting(marker), pack(_fresh(marker)))

    @property
    def tracker(self) -> Any:
        """Its `Average` or `Table`. Internal."""
        return unpack(self.packed, _structure(self.marker.anonymous()))

    @property
    def name(self) -> str | None:
        """The marker's name, a layer's path, or None."""
        return self.marker.name

    @property
    def parts(self) -> Parts:
        """The arrays of `value`."""
        return self.tracker.value

    @property
    def value(self) -> Any:
        """An array, ``(mean, variance)`` for `moments`, or a `Covariance`.

        It has a leading axis for each `scan` or `vmap` around the marker.
        """
        return self.marker.kind.present(self.parts)

    def tree_flatten(self) -> Any:
        return (self.packed,), self.marker

    def tree_flatten_with_keys(self) -> Any:
        key = jax.tree_util.DictKey(self.marker.label)
        return [(key, self.packed)], self.marker

    @classmethod
    def tree_unflatten(cls, marker: Marker[Kind], children: Sequence[Any]) -> Self:
        return cls(marker, *children)


@jax.tree_util.register_pytree_with_keys_class
class Estimates(tuple[Estimate, ...]):
    """A tuple in the order of tracing, which can also be indexed by key.

    As a pytree it is in the order of the keys, as a dict is.
    """

    by_key: dict[str, Estimate]

    def __new__(cls, by_key: Mapping[str, Estimate]) -> Self:
        self = super().__new__(cls, by_key.values())
        self.by_key = dict(by_key)
        return self

    def __getitem__(self, key: Any) -> Any:
        return self.by_key[key] if isinstance(key, str) else super().__getitem__(key)

    def __reduce__(self) -> Any:
        return type(self), (self.by_key,)

    def __getattr__(self, name: str) -> NoReturn:
        # Flax asks each tuple for `_fields` just before it looks for a way to save it.
        # So this works whenever Flax is imported, and never has to import it.
        if serialization := sys.modules.get("flax.serialization"):
            _register(serialization)
        raise AttributeError(f"A tuple of estimates has no attribute {name!r}.")

    def with_trackers(self, trackers: Mapping[str, Any]) -> Self:
        """A copy in which the given keys have other trackers."""
        new = {k: Estimate(self[k].marker, pack(x)) for k, x in trackers.items()}
        return type(self)(self.by_key | new)

    def tree_flatten(self) -> Any:
        by_key = self.by_key
        return [by_key[key] for key in sorted(by_key)], tuple(by_key)

    def tree_flatten_with_keys(self) -> Any:
        children, keys = self.tree_flatten()
        names = map(jax.tree_util.DictKey, sorted(keys))
        return list(zip(names, children, strict=True)), keys

    @classmethod
    def tree_unflatten(cls, keys: Sequence[str], children: Iterable[Any]) -> Self:
        by_key: dict[str, Any] = dict.fromkeys(keys)
        by_key.update(zip(sorted(keys), children, strict=True))
        return cls(by_key)


@functools.cache
def _register(flax: Any) -> None:
    def as_dict(estimates: Estimates) -> dict[str, Any]:
        return {k: {e.marker.label: e.packed} for k, e in estimates.by_key.items()}

    def load(estimates: Estimates, saved: dict[str, Any]) -> Estimates:
        found = flax.from_state_dict(as_dict(estimates), saved)
        pairs = estimates.by_key.items()
        return Estimates({k: Estimate(e.marker, *found[k].values()) for k, e in pairs})

    flax.register_serialization_state(
        Estimates, lambda estimates: flax.to_state_dict(as_dict(estimates)), load
    )


def lasting(marker: Marker[Kind]) -> Marker[Kind]:
    """What a state keeps of a marker: nothing that the batch's size decides."""
    parts, counts = marker.parts, marker.counts
    if marker.size is not None:
        parts, counts = tuple((1, *part[1:]) for part in parts), ()
    return Marker(
        marker.kind,
        marker.name,
        None if marker.rate is None else "its own",
        marker.size,
        layer=marker.layer,
        total=None if marker.total is None else 1,
        lanes=marker.lanes,
        key=marker.key,
        source=marker.source,
        loops=marker.loops,
        parts=parts,
        counts=counts,
        dtype=marker.dtype,
    )


_REMEDY = (
    "It belongs to another loss, or the loss has changed since `init`. Call `init` "
    "with this loss, and carry the old state over with compjax.restore(old, new)."
)


def check_match(markers: Sequence[Marker[Kind]], kept: Iterable[Marker[Kind]]) -> None:
    """Raises unless the markers that a state ``kept`` are those of a loss."""
    by_key = {marker.key: marker for marker in kept}
    if by_key.keys() != (keys := {marker.key for marker in markers}):
        raise ValueError(
            f"The state has no estimate for {sorted(keys - by_key.keys())}, and the "
            f"loss has no marker for {sorted(by_key.keys() - keys)}. {_REMEDY}"
        )
    for marker in markers:
        check_fit(marker, other := by_key[marker.key])
        own, other = lasting(marker), lasting(other)
        if (own.total, own.counts) != (other.total, other.counts):
            raise ValueError(f"The state has another mask for the {marker}. {_REMEDY}")


def check_fit(marker: Marker[Kind], kept: Marker[Kind]) -> None:
    """Raises unless a marker has the kind and the shape of an estimate's."""
    if marker.label != kept.label:
        raise ValueError(
            f"The {marker} has the name of a {kept.label} in the state. Use the same "
            "kind of marker as in the state's loss, or give the marker another name."
        )
    if marker.shapes != kept.shapes:
        raise ValueError(
            f"The {marker} has shape {marker.shapes[0]}, but its estimate has shape "
            f"{kept.shapes[0]}. Most likely the marker keeps the batch axis: include "
            "that axis in `axis=`, use jnp.mean for a mean within each example, or "
            "pass index= for a table. Otherwise the state belongs to another loss."
        )
