"""What the exact passes do with batches of one shape, several in a call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from compjax._jaxpr import roles, steering
from compjax._jaxpr.marker import Marker
from compjax._jaxpr.primitive import Marking, Observation, Parts, marking
from compjax._markers.kinds import Kind, divide, select, spread
from compjax._markers.normalization import exact_statistics
from compjax._rows.check import Findings
from compjax._tracking.estimator import LossFn, trace_loss

type Step = Callable[[Kernel, Any, Any, Any], tuple[Any, Any]]
"""``step(kernel, constants, batch, sums) -> (sums, output)``."""

_BYTES, _ARRAYS = 2**18, 32  # The most in one call, unless a single batch has more.


class Total(NamedTuple):
    """A statistic of ``weight`` values."""

    value: Parts
    weight: jax.Array


def on_device[T](tree: T) -> T:
    """A tree of JAX arrays. Others are copied, as a loader may reuse its buffers."""
    return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jnp.array(x), tree)


def _nothing(marker: Marker[Kind]) -> Total:
    value = tuple(jnp.zeros(shape, marker.dtype) for shape in marker.shapes)
    return Total(value, jnp.zeros(marker.loops + marker.counts, marker.dtype))


def _add(totals: Any, terms: Any) -> Any:
    """Sums in at least float32. ``totals`` is None at first."""
    terms = jax.tree.map(
        lambda x: x.astype(jnp.promote_types(x.dtype, "float32")), terms
    )
    return terms if totals is None else jax.tree.map(jnp.add, totals, terms)


class Kernel:
    """A loss, traced once at a batch's shape.

    ``rows`` is the whole data's number, if the loss has asked for it.

    Attributes:
        capacity: How many such batches one call takes.
        findings: What the loss does with its rows, once it has been examined.
    """

    def __init__(
        self, loss_fn: LossFn, has_aux: bool, params: Any, batch: Any, rows: int | None
    ) -> None:
        with exact_statistics(True), marking(rows or Marking.EXACT):
            self.program = trace_loss(loss_fn, params, batch, has_aux)
        for marker in self.program.markers:
            if marker.size is not None:
                raise ValueError(
                    f"The {marker} has index=, so it pairs rows within a batch, and "
                    "passes would never see pairs across batches. Call the loss once "
                    "on all the data instead."
                )
        self.analysis = roles.analyse(self.program, params, batch, depth=True)
        self.program.markers = self.analysis.markers
        self.loss_fn, self.has_aux = loss_fn, has_aux
        self.nothing = list(map(_nothing, self.program.markers))
        self.no_loss = _add(
            None, jnp.zeros_like(jax.tree.leaves(self.program.output)[0])
        )
        self.capacity = _capacity(self.program.body.jaxpr, batch)
        self.findings: Findings | None = None
        self._compiled: dict[Any, Any] = {}

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """``function(self, *args)``, compiled for as long as this kernel is kept."""
        with jax.debug_key_reuse(False):  # Each pass must draw the same noise.
            return self._jitted(function)(*args)

    def fold(
        self, step: Step, constants: Any, batches: Sequence[Any], sums: Any
    ) -> Any:
        """Takes the step on each batch. Returns the sums, and the last output."""
        if self.capacity == 1:
            return self.call(step, constants, *batches, sums)
        filler = on_device(batches[-1])
        padded = [*batches, *[filler] * (self.capacity - len(batches))]
        with jax.debug_key_reuse(False):
            return self._jitted(_loop, step)(constants, padded, len(batches), sums)

    def _jitted(self, function: Callable[..., Any], *steps: Step) -> Any:
        if (key := (function, *steps)) not in self._compiled:
            inner = map(self._jitted, steps)
            self._compiled[key] = jax.jit(functools.partial(function, self, *inner))
        return self._compiled[key]

    def run(
        self, params: Any, batch: Any, values: list[Parts]
    ) -> tuple[Any, list[Total]]:
        """The output, and what each marker sees, while they give ``values``."""

        def handler(marker: Marker, value: Parts, seen: Observation[jax.Array]) -> Any:
            total = Total(seen.statistic, seen.weight)
            return value, total if marker.differentiable else lax.stop_gradient(total)

        return self.program.run(handler, values, params, batch)

    def forward(
        self, constants: Any, batch: Any, sums: tuple[list[Total], Any]
    ) -> tuple[tuple[list[Total], Any], Any]:
        """The `Step` that adds a batch to the statistics and to the loss."""
        params, values = constants
        output, seen = self.run(params, batch, values)
        totals = []
        for marker, old, new in zip(self.program.markers, sums[0], seen, strict=True):
            weight = old.weight + new.weight
            gain = divide(new.weight, weight)
            totals.append(Total(marker.kind.blend(old.value, new.value, gain), weight))
        return (totals, _add(sums[1], jax.tree.leaves(output)[0])), output

    def backward(self, constants: Any, batch: Any, sums: Any) -> tuple[Any, Any]:
        """The `Step` that adds a batch to the loss, the gradient and the adjoints."""
        params, exact, adjoints = constants

        def lagrangian(params: Any, values: list[Parts]) -> Any:
            output, seen = self.run(params, batch, values)
            total = loss = _add(None, jnp.asarray(jax.tree.leaves(output)[0]))
            for marker, whole, part, adjoint in zip(
                self.program.markers, exact, seen, adjoints, strict=True
            ):
                statistic = select(part.weight > 0, part.value, whole.value)
                terms = marker.kind.linearize(statistic, whole.value)
                share = divide(part.weight, whole.weight)
                for term, factor in zip(terms, adjoint, strict=True):
                    term = spread(share, term) * factor * term
                    total += term.sum().astype(loss.dtype)
            return total, (loss, output)

        values = [total.value for total in exact]
        derivatives, (loss, output) = jax.grad(lagrangian, (0, 1), has_aux=True)(
            params, values
        )
        return _add(sums, (loss, *derivatives)), output

    def zeros(self, params: Any) -> tuple[Any, Any, list[Parts]]:
        """Empty sums for the loss, the gradient and the adjoints."""
        shapes = self.no_loss, params, [total.value for total in self.nothing]
        return _add(None, optax.tree.zeros_like(shapes))

    def plain_gradient(self, params: Any, batch: Any) -> Any:
        """The ordinary mini-batch gradient."""
        return jax.value_and_grad(self.loss_fn, has_aux=self.has_aux)(params, batch)[1]


def _capacity(jaxpr: Any, batch: Any) -> int:
    types = [jax.typeof(x) for x in jax.tree.leaves(batch)]
    if not types or steering.slow_in_a_loop(jaxpr):
        return 1
    size = sum(x.size * x.dtype.itemsize for x in types)
    return max(min(_BYTES // (size or 1), _ARRAYS // len(types)), 1)


def _loop(
    _: Kernel, step: Any, constants: Any, batches: list[Any], count: int, sums: Any
) -> Any:
    stacked = jax.tree.map(lambda *arrays: jnp.stack(arrays), *batches)

    def body(k: jax.Array, carry: Any) -> Any:
        return step(constants, jax.tree.map(lambda x: x[k], stacked), carry[0])

    output = optax.tree.zeros_like(step.eval_shape(constants, batches[0], sums)[1])
    return lax.fori_loop(0, count, body, (sums, output))
