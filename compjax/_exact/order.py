"""Whether batches come in order, and how long their cycle is."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from compjax._exact.kernel import Kernel, Total
from compjax._exact.passes import Passes
from compjax._markers.kinds import divide, select, spread
from compjax._tracking import rate

_COLUMNS = 64  # Of the markers' entries.
_SIGNIFICANT = 4.5  # Standard deviations, which shuffled data very seldom reaches.
_CYCLES = 10  # An average over a single cycle still swings with it.


def ordered_rate(passes: Passes) -> float | None:
    """The rate that averages over the batches' order, or None if they show none."""
    series = _ranks(_departures(passes))
    length = len(series)
    # Each column's agreement with itself a batch later, in standard deviations of that
    # of a shuffled column. An order may show clearly in a few, or faintly in all.
    scores = (series[1:] * series[:-1]).sum(0) / length**0.5
    if (scores > _SIGNIFICANT).any():
        series = series[:, scores > _SIGNIFICANT]
    elif scores.sum() <= _SIGNIFICANT * np.linalg.norm(series.T @ series) / length:
        return None
    spectrum = np.abs(np.fft.rfft(series, 2 * length, 0)) ** 2
    sums = np.fft.irfft(spectrum.mean(1))[:length]
    alike = sums / np.arange(length, 0, -1)  # The autocorrelation, by lag.
    # A cycle ends where batches have become unlike the first, and then like it again.
    alike = alike[: length // 2 + 1]
    again = np.maximum.accumulate(alike <= 0) & (alike > 0.75 * sums[1] / length)
    cycle = again.argmax() if again.any() else length
    return 1 / int(min(_CYCLES * cycle, length))


def _departures(passes: Passes) -> np.ndarray:
    """By batch, some entries of its markers' weighted errors, and of its gradient.

    The gradient shows an order that the statistics hide, as they can at zero weights.
    """
    exact = passes.statistics()
    if not exact:
        return np.zeros((1, 0))
    rows = (
        np.array(kernel.call(_departure, passes.params, exact, batch))
        for kernel, batch in passes.each("order")
    )
    return np.stack(list(rows))


def _departure(
    kernel: Kernel, params: Any, exact: list[Total], batch: Any
) -> jax.Array:
    _, seen = kernel.run(params, batch, [total.value for total in exact])
    found = []
    for marker, whole, part in zip(kernel.program.markers, exact, seen, strict=True):
        statistic = select(part.weight > 0, part.value, whole.value)
        ends = (marker.kind.linearize(x, whole.value) for x in (statistic, whole.value))
        share = divide(part.weight, whole.weight)
        pairs = zip(*ends, strict=True)
        found.append(rate.sample([spread(share, a) * (a - b) for a, b in pairs]))
    row = jnp.concatenate(found)
    grads = kernel.plain_gradient(params, batch)
    entries = rate.sample([leaf.real for leaf in jax.tree.leaves(grads)])
    return jnp.concatenate([row[:: -(-len(row) // _COLUMNS) | 1], entries])


def _ranks(series: np.ndarray) -> np.ndarray:
    """Standardised ranks, so that no outlier decides. Constant columns are left out."""
    ranks = np.zeros(series.shape)
    for j, column in enumerate(series.T):
        _, places, ties = np.unique(column, return_inverse=True, return_counts=True)
        ranks[:, j] = (np.cumsum(ties) - ties / 2)[places]
    ranks = ranks[:, ranks.std(0) > 0]
    return (ranks - ranks.mean(0)) / ranks.std(0)
