"""Exact statistics and gradients, one level of nesting for each pass over the data.

A forward pass holds every marker at its last value and averages what each one sees,
so pass j makes the markers of depth j exact. Backward passes do the same for the
adjoints, from the outside in.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from compjax._jaxpr import roles
from compjax._jaxpr.marker import Marker
from compjax._jaxpr.primitive import Observation, Parts
from compjax._markers.kinds import Kind, divide, select, spread
from compjax._markers.normalization import exact_statistics
from compjax._tracking.estimates import check_match
from compjax._tracking.estimator import LossFn, check_params, trace_loss

_SAMPLE = 4


class Total(NamedTuple):
    """A statistic of ``weight`` values."""

    value: Parts
    weight: jax.Array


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
    """What the passes do with a batch of one shape. The loss is traced once."""

    def __init__(self, loss_fn: LossFn, has_aux: bool, params: Any, batch: Any) -> None:
        with exact_statistics(True):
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
        self.nothing = list(map(_nothing, self.program.markers))
        self.forward = jax.jit(self._forward)
        self.backward = jax.jit(self._backward)

    def run(
        self, params: Any, batch: Any, values: list[Parts]
    ) -> tuple[Any, list[Total]]:
        """The output, and what each marker sees, while they give ``values``."""

        def handler(marker: Marker, value: Parts, seen: Observation[jax.Array]) -> Any:
            total = Total(seen.statistic, seen.weight)
            return value, total if marker.differentiable else lax.stop_gradient(total)

        return self.program.run(handler, values, params, batch)

    def _forward(
        self,
        params: Any,
        batch: Any,
        values: list[Parts],
        sums: tuple[list[Total], Any],
    ) -> tuple[tuple[list[Total], Any], Any]:
        """Adds a batch to the statistics and to the loss. Also returns its output."""
        output, seen = self.run(params, batch, values)
        totals = []
        for marker, old, new in zip(self.program.markers, sums[0], seen, strict=True):
            weight = old.weight + new.weight
            gain = divide(new.weight, weight)
            totals.append(Total(marker.kind.blend(old.value, new.value, gain), weight))
        return (totals, _add(sums[1], jax.tree.leaves(output)[0])), output

    def _backward(
        self,
        params: Any,
        batch: Any,
        exact: list[Total],
        adjoints: list[Parts],
        sums: Any,
    ) -> tuple[Any, Any]:
        """Adds a batch to the loss, the gradient and the adjoints."""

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
        loss = jax.tree.leaves(self.program.output)[0]
        shapes = loss, params, [total.value for total in self.nothing]
        return _add(None, jax.tree.map(jnp.zeros_like, shapes))


@functools.lru_cache(maxsize=8)
def _kernels(loss_fn: LossFn, has_aux: bool) -> dict[Any, Kernel]:
    """A loss's kernels by shape, so that a solver's many calls compile once."""
    return {}


class Passes:
    """Passes of one loss, at fixed parameters, over one collection of batches.

    Attributes:
        sample: The first few batches.
        first: The kernel of the first batch.
        size: The number of batches, once there has been a pass.
    """

    def __init__(
        self,
        loss_fn: LossFn,
        params: Any,
        batches: Iterable[Any],
        has_aux: bool,
        progress: bool,
    ) -> None:
        if isinstance(batches, Iterator | Mapping) or not isinstance(batches, Iterable):
            raise TypeError(
                "`batches` must be iterable more than once, as each level of nesting "
                f"takes a pass, but it is a {type(batches).__name__}. Pass a list of "
                "batches, or an object whose __iter__ starts afresh."
            )
        if not isinstance(loss_fn, Hashable) or not jax.tree_util.all_leaves([loss_fn]):
            loss_fn = functools.partial(loss_fn)  # It may change, so it is traced anew.
        self.loss_fn, self.has_aux, self.progress = loss_fn, has_aux, progress
        self.params, self.batches = jax.tree.map(jnp.asarray, params), batches
        self.size = 0
        # The first pass starts here, and `fold` continues it.
        rest = iter(batches)
        self.sample = [
            jax.tree.map(jnp.array, batch)  # A copy: a loader may reuse its buffers.
            for batch in itertools.islice(rest, _SAMPLE)
        ]
        if not self.sample:
            raise ValueError("`batches` is empty. Pass at least one batch.")
        self._first_pass = itertools.chain(self.sample, rest)
        self.first = self.kernel(self.sample[0])
        self._met = {self.first}

    def over(self, params: Any, batches: list[Any]) -> "Passes":
        """The same loss, at other parameters and on other batches."""
        return Passes(self.loss_fn, params, batches, self.has_aux, False)

    def plain_gradient(self, params: Any, batch: Any) -> Any:
        """The ordinary mini-batch gradient."""
        return jax.value_and_grad(self.loss_fn, has_aux=self.has_aux)(params, batch)[1]

    @property
    def ragged(self) -> bool:
        """Whether the batches so far had more than one shape."""
        return len(self._met) > 1

    def kernel(self, batch: Any) -> Kernel:
        """The kernel for a batch of this shape."""
        leaves, structure = jax.tree.flatten((self.params, batch))
        key = structure, tuple((t.shape, t.dtype) for t in map(jax.typeof, leaves))
        kernels = _kernels(self.loss_fn, self.has_aux)
        if key not in kernels:
            kernels[key] = Kernel(self.loss_fn, self.has_aux, self.params, batch)
        return kernels[key]

    def fold(self, label: str, sums: Any, add: Callable[..., Any]) -> Any:
        """One pass of ``sums, output = add(kernel, batch, sums)``. Returns the last."""
        batches = self.batches if self.size else self._first_pass
        if self.progress:
            from tqdm.auto import tqdm

            batches = tqdm(batches, label, self.size or None, leave=False)
        size = 0
        for batch in batches:
            kernel = self.kernel(batch)
            if kernel not in self._met:
                check_match(kernel.program.markers, self.first.program.markers)
                self._met.add(kernel)
            # Waiting keeps batches from piling up in the device's queue.
            sums, output = jax.block_until_ready(add(kernel, batch, sums))
            size += 1
        if self.size not in (0, size):
            raise ValueError(
                f"`batches` gave {self.size} batches on one pass and {size} on the "
                "next. Its __iter__ must start afresh, and give the same data."
            )
        self.size = size
        return sums, output

    def _forward(self, label: str, exact: list[Total]) -> Any:
        def add(kernel: Kernel, batch: Any, sums: Any) -> Any:
            values = [total.value for total in exact]
            return kernel.forward(self.params, batch, values, sums)

        return self.fold(label, (self.first.nothing, self.first.zeros(())[0]), add)

    def statistics(self) -> list[Total]:
        """The exact statistic of each marker."""
        exact = self.first.nothing
        for level in range(1, self.first.analysis.depth + 1):
            (exact, _), _ = self._forward(f"statistics, level {level}", exact)
        return exact

    def value(self) -> Any:
        """The exact loss, with the aux of one batch."""
        exact, kernel = self.statistics(), self.first
        if exact and not kernel.analysis.direct:  # Any batch gives the loss.
            values = [total.value for total in exact]
            empty = kernel.nothing, kernel.zeros(())[0]
            return kernel.forward(self.params, self.sample[0], values, empty)[1]
        (_, loss), output = self._forward("loss", exact)
        self._require_equal_batches()
        return _with_loss(output, loss / self.size)

    def value_and_grad(self) -> tuple[Any, Any]:
        """The exact loss and gradient."""
        check_params(self.params)
        exact, kernel = self.statistics(), self.first
        # Summed over batches, each of which brings a whole loss, adjoints are `size`
        # times too large. That is the scale at which `backward` needs them.
        adjoints, levels = kernel.zeros(())[2], kernel.analysis.depth + 1
        if exact and not kernel.analysis.direct:  # Any batch gives the outermost ones.
            zeros = kernel.zeros(self.params)
            sums, _ = kernel.backward(
                self.params, self.sample[0], exact, adjoints, zeros
            )
            adjoints, levels = (
                jax.tree.map(lambda x: x * self.size, sums[2]),
                levels - 1,
            )

        def add(kernel: Kernel, batch: Any, sums: Any) -> Any:
            return kernel.backward(self.params, batch, exact, adjoints, sums)

        for level in range(levels, 0, -1):
            label = f"gradient, level {level}"
            (loss, grads, adjoints), output = self.fold(
                label, kernel.zeros(self.params), add
            )
            self._require_equal_batches()
        grads = jax.tree.map(
            lambda g, p: (g / self.size).astype(p.dtype), grads, self.params
        )
        return _with_loss(output, loss / self.size), grads

    def _require_equal_batches(self) -> None:
        if self.first.analysis.direct and self.ragged:
            raise ValueError(
                "The batches differ in shape, and the loss uses them outside any "
                "marker, so their weights are unknown. Mark the outermost mean too: "
                "return compjax.mean(losses)."
            )


def _with_loss(output: Any, loss: jax.Array) -> Any:
    (old, *aux), structure = jax.tree.flatten(output)
    return jax.tree.unflatten(structure, [loss.astype(old.dtype), *aux])
