"""Exact statistics and gradients, one level of nesting for each pass over the data.

A forward pass holds every marker at its last value and averages what each one sees,
so pass j makes the markers of depth j exact. Backward passes do the same for the
adjoints, from the outside in.
"""

import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
import optax

from compjax._exact.kernel import Kernel, Step, Total, on_device
from compjax._mark.marked import NeedsSize
from compjax._rows.check import Findings, examine
from compjax._tracking.estimates import check_match
from compjax._tracking.estimator import LossFn, check_params


@functools.lru_cache(maxsize=8)
def _kernels(loss_fn: LossFn, has_aux: bool) -> dict[Any, dict[Any, Any]]:
    """A loss's kernels by the shapes of its arguments, so that calls share them."""
    return {}


_forget_with_jax = jax.jit(lambda: _kernels.cache_clear())
"""Its body runs only when it is traced: at first, and after `jax.clear_caches`."""


def _shapes(tree: Any) -> Hashable:
    leaves, structure = jax.tree.flatten(tree)
    return structure, *[(x.shape, x.dtype) for x in map(jax.typeof, leaves)]


def _kept(batch: Any) -> Any:
    """A batch that will not change, though a loader may reuse its NumPy buffers."""
    return jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, batch)


class Passes:
    """Passes of one loss, at fixed parameters, over one collection of batches.

    Attributes:
        sample: The first batch.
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
        self.params, self.batches = on_device(params), batches
        self.size = 0
        _forget_with_jax()
        self._kernels = _kernels(loss_fn, has_aux).setdefault(_shapes(self.params), {})
        # The first pass starts here, and `each` continues it.
        rest = iter(batches)
        if not (first := list(map(on_device, itertools.islice(rest, 1)))):
            raise ValueError("`batches` is empty. Pass at least one batch.")
        self.sample, self._first_pass = first[0], itertools.chain(first, rest)
        self._rows: int | None = None
        if isinstance(self._traced(self.sample), int):
            self._rows = sum(map(self._traced, self._first_pass))
            self._first_pass = itertools.chain(batches)
        self.first = self.kernel(self.sample)
        self._met = {self.first}

    def examine(self) -> Findings:
        """What the loss does with the rows of the first batch."""
        if (kernel := self.first).findings is None:
            args = self.loss_fn, kernel.program, self.params, self.sample
            kernel.findings = examine(*args, exact=True)
        return kernel.findings

    @property
    def ragged(self) -> bool:
        """Whether the batches so far had more than one shape."""
        return len(self._met) > 1

    def kernel(self, batch: Any) -> Kernel:
        """The kernel for a batch of this shape."""
        if isinstance(kernel := self._traced(batch), int):
            raise ValueError(
                "The loss depends on the number of rows for some batches only. Pass "
                "that number as compjax.mark(loss_fn, size=...)."
            )
        return kernel

    def _traced(self, batch: Any) -> Any:
        """That, or the batch's number of rows if `mark` needs the whole data's."""
        if (key := (_shapes(batch), self._rows)) not in self._kernels:
            args = self.loss_fn, self.has_aux, self.params, batch, self._rows
            try:
                self._kernels[key] = Kernel(*args)
            except NeedsSize as need:
                self._kernels[key] = need.args[0]
        return self._kernels[key]

    def each(self, label: str) -> Iterator[tuple[Kernel, Any]]:
        """One pass over the batches, each with its kernel."""
        batches = self.batches if self.size else self._first_pass
        if self.progress:
            from tqdm.auto import tqdm

            batches = tqdm(batches, label, self.size or None, leave=False)
        size, listed = 0, isinstance(self.batches, list | tuple)
        for batch in batches:
            kernel = self.kernel(batch)
            if kernel not in self._met:
                check_match(kernel.program.markers, self.first.program.markers)
                self._met.add(kernel)
            yield kernel, batch if listed else _kept(batch)
            size += 1
        if self.size not in (0, size):
            raise ValueError(
                f"`batches` gave {self.size} batches on one pass and {size} on the "
                "next. Its __iter__ must start afresh, and give the same data."
            )
        self.size = size

    def fold(self, label: str, step: Step, constants: Any, sums: Any) -> Any:
        """One pass of a step. Returns the sums, and the last output."""
        for kernel, pairs in itertools.groupby(self.each(label), lambda pair: pair[0]):
            for chunk in itertools.batched((x for _, x in pairs), kernel.capacity):
                # Waiting keeps batches from piling up in the device's queue.
                jax.block_until_ready(jax.tree.leaves(sums)[-1])
                sums, output = kernel.fold(step, constants, chunk, sums)
        return sums, output

    def _forward(self, exact: list[Total]) -> tuple[Step, Any, Any]:
        """The step, the constants and the first sums of a forward pass."""
        constants = self.params, [total.value for total in exact]
        return Kernel.forward, constants, (self.first.nothing, self.first.no_loss)

    def _once(self, step: Step, constants: Any, sums: Any) -> Any:
        return self.first.fold(step, constants, [self.sample], sums)

    def statistics(self) -> list[Total]:
        """The exact statistic of each marker."""
        exact = self.first.nothing
        for level in range(1, self.first.analysis.depth + 1):
            label = f"statistics, level {level}"
            (exact, _), _ = self.fold(label, *self._forward(exact))
        return exact

    def value(self) -> Any:
        """The exact loss, with the aux of one batch."""
        exact = self.statistics()
        if exact and not self.first.analysis.direct:  # Any batch gives the loss.
            return self._once(*self._forward(exact))[1]
        (_, loss), output = self.fold("loss", *self._forward(exact))
        self._require_equal_batches()
        return self._with_loss(output, loss)

    def value_and_grad(self) -> tuple[Any, Any]:
        """The exact loss and gradient."""
        check_params(self.params)
        exact, kernel = self.statistics(), self.first
        zeros = kernel.call(Kernel.zeros, self.params)
        # Summed over batches, each of which brings a whole loss, adjoints are `size`
        # times too large. That is the scale at which `backward` needs them.
        adjoints, levels = zeros[2], kernel.analysis.depth + 1
        if exact and not kernel.analysis.direct:  # Any batch gives the outermost ones.
            sums, _ = self._once(Kernel.backward, (self.params, exact, adjoints), zeros)
            adjoints, levels = _times(sums[2], float(self.size), adjoints), levels - 1
        for level in range(levels, 0, -1):
            label, constants = (
                f"gradient, level {level}",
                (self.params, exact, adjoints),
            )
            (loss, grads, adjoints), output = self.fold(
                label, Kernel.backward, constants, zeros
            )
            self._require_equal_batches()
        return self._with_loss(output, loss), _times(grads, 1 / self.size, self.params)

    def _with_loss(self, output: Any, total: jax.Array) -> Any:
        (old, *aux), structure = jax.tree.flatten(output)
        return jax.tree.unflatten(structure, [_times(total, 1 / self.size, old), *aux])

    def _require_equal_batches(self) -> None:
        if self.first.analysis.direct and self.ragged:
            raise ValueError(
                "The batches differ in shape, and the loss uses them outside any "
                "marker, so their weights are unknown. Mark the outermost mean too: "
                "return compjax.mean(losses)."
            )


@jax.jit
def _times[T](tree: T, factor: float, like: T) -> T:
    return optax.tree.cast_like(optax.tree.scale(factor, tree), like)
