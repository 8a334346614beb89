"""Upgrades a state of format 1, which filed estimates by position.

An ordinary marker's estimate was one array of shape ``(*lanes, parts * entries)``,
where the lanes are the axes from `scan` and `vmap`. Markers with the same kind, size,
type and masking shared an array in ``trackers``, with a row for each lane. Along a row
lay the adjoints, their ages, four counts (age, presence, share and mass: for each entry
if there was a mask), and the state of a rate, which started with the rate itself.
"""

import collections
import itertools
import math
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import optax

from compjax._jaxpr.marker import Marker
from compjax._markers.covariance import CrossCovariance, OwnCovariance
from compjax._markers.kinds import Kind, Mean
from compjax._saved.plain import Plain
from compjax._tracking.average import Average
from compjax._tracking.counts import Counts
from compjax._tracking.packing import pack
from compjax._tracking.state import CompositionalState, in_key_order
from compjax._tracking.table import Table

_COUNTERS = "steps", "skipped", "withheld", "started"
_REMEDY = (
    "A checkpoint of format 1 files its estimates by position, so restore it into a "
    "state of the loss that it was saved with. Then restore that into the edited one."
)


def upgrade(saved: Plain, like: CompositionalState) -> Plain:
    """The plain tree of format 2, given a state of the same loss."""
    markers = [estimate.marker for estimate in like.estimates]
    old = [_former(marker) for marker in markers]
    found = _read(saved, list(itertools.chain(*old)))
    estimates, rates = {}, {}
    for marker, former in zip(markers, old, strict=True):
        trackers, own_rates = zip(*itertools.islice(found, len(former)), strict=True)
        tracker = _covariance(marker, *trackers) if trackers[1:] else trackers[0]
        estimates[marker.key] = {marker.label: pack(tracker)}
        rates[marker.key] = max(own_rates)
    tuned = [rates[m.key] for m in markers if m.rate is None and m.size is None]
    counters = np.array([_array(saved[name]) for name in _COUNTERS], np.int32)
    shared = optax.tree.zeros_like(like.shared)
    rate, age = np.array([max(tuned, default=0) or 1, counters[0]], np.float32)
    shared = shared._replace(
        tuner=shared.tuner._replace(current_rate=rate, age=age),
        last_rates=np.array([rates[m.key] for m in in_key_order(markers)], np.float32),
    )
    return saved | {
        "estimates": estimates,
        "packed": pack(shared),
        "counters": counters,
    }


def _array(saved: Plain) -> np.ndarray:
    """The one array of a field, which NNX may have wrapped."""
    return np.asarray(*jax.tree.leaves(saved))


def _former(marker: Marker[Kind]) -> list[Marker[Kind]]:
    """The markers in its place: Barlow Twins and VICReg had several for one."""
    if not isinstance(marker.kind, CrossCovariance):
        return [marker]
    matrix, x, _, y, _ = marker.parts
    sides = [x] if isinstance(marker.kind, OwnCovariance) else [x, y]
    moments = [marker.replace(kind=marker.kind.side, parts=(z, z)) for z in sides]
    return [*moments, marker.replace(kind=Mean(), parts=(matrix,))]


def _covariance(marker: Marker[Any], *trackers: Any) -> Average:
    *sides, product = trackers
    x, y, matrix = sides[0].value, sides[-1].value, product.value[0]
    if sides[1:]:  # Barlow Twins tracked the correlation.
        a, b = (np.sqrt(z[1] + marker.kind.side.epsilon) for z in (x, y))
        matrix = matrix * a[..., :, None] * b[..., None, :]
    # Their cotangents depend on estimates alone, so the adjoints are no longer used.
    value = matrix, *x, *y
    return Average(value, optax.tree.zeros_like(value), product.counts, None)


def _items(saved: Plain, field: str) -> list[Any]:
    items = saved.get(field, {})
    return [items[str(i)] for i in range(len(items))]


def _read(saved: Plain, markers: Sequence[Marker[Kind]]) -> Iterator[tuple[Any, Any]]:
    """Each marker's tracker and rate."""
    estimates, tables = _items(saved, "estimates"), _items(saved, "tables")
    memories = [_array(x) for x in _items(saved, "trackers")]
    _check(len(estimates) == len(markers), f"{len(estimates)} estimates", len(markers))
    groups: dict[Any, int] = {}
    rows_read: collections.Counter[int] = collections.Counter()
    for index, (marker, estimate) in enumerate(zip(markers, estimates, strict=True)):
        if "pickled" in estimate:  # Only a pickle says what it is an estimate of.
            (label,) = estimate["pickled"]
            own = _label(marker.kind, None if marker.layer else marker.name)
            _check(label == own, f"a {label}", f"the {marker}")
        arrays, shape = jax.tree.leaves(estimate), marker.shapes[0]
        if marker.size is not None:
            _check(bool(tables), "no table", f"the {marker}")
            fields: Any = {name: _array(x) for name, x in tables.pop(0).items()}
            yield Table(tuple(arrays), **fields), fields["current_rate"].max()
            continue
        lanes, parts = shape[: len(marker.loops) + marker.lanes], len(marker.parts)
        entries, masked = math.prod(shape[len(lanes) :]), marker.total is None
        shapes = [np.shape(x) for x in arrays]
        _check(
            shapes == [(*lanes, parts * entries)], f"shapes {shapes}", f"the {marker}"
        )

        key = (
            (marker.kind, entries, masked, marker.dtype)
            if marker.rate is None
            else index
        )
        group = groups.setdefault(key, len(groups))
        first, count = rows_read[group], math.prod(lanes)
        rows_read[group] += count
        widths = [parts * entries, entries, *[entries if masked else 1] * 4, 1]
        rows = (
            memories[group][first : first + count] if memories[group:] else np.zeros(0)
        )
        expected = count, sum(widths) + 5 + 5 * parts * entries
        _check(rows.shape == expected, "another kind or mask", f"the {marker}")
        adjoint, _, age, _, _, mass, rate, _ = np.split(rows, np.cumsum(widths), -1)
        value, adjoint = (
            [part.reshape(shape) for part in np.split(np.asarray(x), parts, -1)]
            for x in (arrays[0], adjoint)
        )
        age, mass = (x.reshape(shape if masked else lanes) for x in (age, mass))
        counts = Counts(age, mass, np.zeros_like(age), np.zeros_like(age))
        blank = np.zeros(marker.loops, age.dtype) if marker.kind.linear else None
        fields = tuple(value), tuple(adjoint), counts, blank
        yield Average(*fields), rate.max()


def _check(fits: bool, found: str, expected: Any) -> None:
    if not fits:
        raise ValueError(
            f"The checkpoint has {found} where the loss has {expected}. {_REMEDY}"
        )


# A pickle names its classes by module. These stand for those, and only hold their data.


def _label(kind: Any, name: str | None) -> str:
    return f"{kind} {'with no name' if name is None else repr(name)}"


@jax.tree_util.register_pytree_with_keys_class
class _Estimate(types.SimpleNamespace):
    def tree_flatten_with_keys(self) -> Any:
        label = _label(type(self.form.kind).__name__.lower(), self.name)
        return [(jax.tree_util.DictKey("pickled"), {label: self.arrays})], None

    @classmethod
    def tree_unflatten(cls, _: None, children: Sequence[Any]) -> Any:
        return {"pickled": children[0]}


def _module(name: str, **classes: Any) -> None:
    sys.modules[name] = module = types.ModuleType(name)
    vars(module).update(classes)


_FIELDS = "estimates trackers tables anchor steps skipped withheld started loss aux"
_module(
    "compjax.state",
    CompositionalState=collections.namedtuple("Format1State", _FIELDS),
    Estimate=_Estimate,
    Form=types.SimpleNamespace,
)
_module(
    "compjax._statistics",
    **{kind: type(kind, (), {}) for kind in ("Mean", "LogMeanExp", "Moments")},
)
_module(
    "compjax._tables",
    Table=collections.namedtuple("Table", "memory current_rate evidence bad_ids"),
)
