"""Seven objectives on real data, each with an optimum from another solver."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import compjax
from benchmarks import datasets
from compjax import losses


def _on_device(data):
    # Without the copy, JAX may reuse a float32 buffer of the same NumPy array.
    return jax.tree.map(lambda x: jnp.asarray(x.copy()), data)


class Problem(NamedTuple):
    loss: Any
    data: Any
    start: np.ndarray
    solution: np.ndarray
    classes: np.ndarray | None = None

    @property
    def rows(self):
        return len(jax.tree.leaves(self.data)[0])

    def gaps(self, params):
        """The full-data loss above the optimum, in float64, for a stack of params."""
        with jax.enable_x64():
            loss = functools.partial(jax.jit(self.loss), batch=_on_device(self.data))
            flat = np.asarray(params, float).reshape(-1, *self.start.shape)
            values = np.array([loss(p) for p in flat]) - float(loss(self.solution))
        return values.reshape(params.shape[: -self.start.ndim])


def _portfolio(loss, **objective):
    from skfolio.optimization import MeanRisk

    returns = datasets.sp500_returns()
    weights = MeanRisk(**objective).fit(returns).weights_
    logits = np.log(np.maximum(weights, 1e-30))
    return Problem(loss, returns, np.zeros_like(logits), logits)


def sharpe():
    from skfolio.optimization import ObjectiveFunction

    def loss(logits, batch):
        # Without an epsilon, the plain loss of a single day would be infinite.
        return losses.sharpe(batch @ jax.nn.softmax(logits), epsilon=1e-8)

    return _portfolio(loss, objective_function=ObjectiveFunction.MAXIMIZE_RATIO)


def mean_variance():
    from skfolio.optimization import ObjectiveFunction

    def loss(logits, batch):
        return losses.mean_variance(batch @ jax.nn.softmax(logits), 0.2)

    utility = ObjectiveFunction.MAXIMIZE_UTILITY
    return _portfolio(loss, objective_function=utility, risk_aversion=0.2)


def cox():
    from sksurv.linear_model import CoxPHSurvivalAnalysis
    from sksurv.util import Surv

    x, days, died = datasets.flchain()
    years = (days // 365).astype(int)

    def loss(w, batch):
        grid = jnp.arange(years.max() + 1)
        return losses.cox(batch[0] @ w, *batch[1:], grid=grid, size=len(x))

    fit = CoxPHSurvivalAnalysis(ties="breslow").fit(
        x, Surv.from_arrays(died, years + 1)
    )
    return Problem(loss, (x, years, died), np.zeros(x.shape[1]), fit.coef_)


def lbfgs(loss, data, start):
    """Full-batch L-BFGS in float64: the solution, and each point that it evaluated."""
    points = []
    with jax.enable_x64():
        batch = _on_device(data)
        compiled = jax.jit(
            jax.value_and_grad(lambda p, batch: loss(p.reshape(start.shape), batch))
        )

        def evaluate(p):
            points.append(p.reshape(start.shape).copy())
            return jax.device_get(compiled(p, batch))

        fit = scipy.optimize.minimize(
            evaluate,
            start.ravel(),
            jac=True,
            method="L-BFGS-B",
            options={"maxiter": 2000, "ftol": 1e-14, "gtol": 1e-9},
        )
    return fit.x.reshape(start.shape), np.stack(points)


def _solved_by_lbfgs(loss, data, start):
    classes = datasets.fashion_mnist()[1]
    return Problem(loss, data, start, lbfgs(loss, data, start)[0], classes)


@functools.cache
def _clothes():
    """32 principal components and a constant, labels, and which images are bright."""
    images, labels = datasets.fashion_mnist()
    x = np.c_[datasets.whiten(images, 32), np.ones(len(images))]
    brightness = images.mean((1, 2))
    return x, labels, brightness > np.median(brightness)


def _logistic(logits, positive):
    return jax.nn.softplus(jnp.where(positive, -logits, logits))


def tilted_risk():
    """Shirts against the rest, with the logistic loss tilted at temperature 1."""
    x, labels, _ = _clothes()

    def loss(w, batch):
        x, shirt = batch
        return losses.tilted(_logistic(x @ w, shirt))

    return _solved_by_lbfgs(loss, (x, labels == 6), np.zeros(x.shape[1]))


def dice():
    """Shirts against the rest. Weight decay keeps the optimum finite."""
    x, labels, _ = _clothes()

    def loss(w, batch):
        x, shirt = batch
        return losses.dice(jax.nn.sigmoid(x @ w), shirt) + 1e-3 * w @ w

    return _solved_by_lbfgs(loss, (x, labels == 6), np.zeros(x.shape[1]))


def fairness_gap():
    """Upper-body garments, with the same mean score for bright and dark images."""
    x, labels, bright = _clothes()

    def loss(w, batch):
        x, top, bright = batch
        penalty = losses.demographic_parity(jax.nn.sigmoid(x @ w), bright)
        return compjax.mean(_logistic(x @ w, top)) + 2 * penalty

    top = np.isin(labels, [0, 2, 4, 6])
    return _solved_by_lbfgs(loss, (x, top, bright), np.zeros(x.shape[1]))


def barlow_twins():
    """Four linear features each for the upper and the lower half of an image."""
    images, _ = datasets.fashion_mnist()
    halves = datasets.whiten(images[:, :14], 12), datasets.whiten(images[:, 14:], 12)

    def loss(w, batch):
        return losses.barlow_twins(batch[0] @ w[0], batch[1] @ w[1], redundancy=1.0)

    start = np.random.default_rng(0).normal(size=(2, 12, 4)) / np.sqrt(12)
    return _solved_by_lbfgs(loss, halves, start)


def rare_ratio():
    """A mean loss over the share, plus 1e-8, of a group of one row in 1,000."""
    x, labels, _ = _clothes()
    rare = np.arange(len(x)) % 1000 == 0

    def loss(w, batch):
        x, shirt, rare = batch
        ratio = compjax.mean(_logistic(x @ w, shirt)) / (compjax.mean(rare) + 1e-8)
        return 1e-3 * ratio + 1e-2 * w @ w

    return _solved_by_lbfgs(loss, (x, labels == 6, rare), np.zeros(x.shape[1]))


PROBLEMS = {
    build.__name__: build
    for build in (
        sharpe,
        mean_variance,
        cox,
        tilted_risk,
        dice,
        fairness_gap,
        barlow_twins,
    )
}
