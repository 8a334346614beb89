"""Whether a loss needs compjax, and whether it is fully marked."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import optax

from compjax._exact.kernel import Kernel
from compjax._exact.order import ordered_rate
from compjax._exact.passes import Passes
from compjax._tracking.estimator import LossFn, gradient_estimator
from compjax._tracking.state import init_state

_NEGLIGIBLE = 0.01


class Diagnosis(NamedTuple):
    """The result of `diagnose`. It prints as its verdict.

    Attributes:
        plain_error: The distance of the average plain mini-batch gradient from the
            true gradient, over the true gradient's norm. NaN if a mean is unmarked,
            since the true gradient is then unknown.
        compjax_error: The same for compjax's gradient, once it has settled.
        unmarked: Whether the loss depends on how rows are grouped into batches. None
            if no array of the batch was found to hold rows.
        verdict: What to do.
        rate: If the batches come in order, the ``rate=`` that averages over it.
    """

    plain_error: float
    compjax_error: float
    unmarked: bool | None
    verdict: str
    rate: float | None = None

    def __repr__(self) -> str:
        return self.verdict


def diagnose(
    loss_fn: LossFn,
    params: Any,
    batches: Iterable[Any],
    *,
    has_aux: bool = False,
    steps: int = 2000,
    progress: bool = False,
) -> Diagnosis:
    """Measures the bias of the plain gradient and of compjax's, and prints a verdict.

    Give it batches of the size and in the order that you train with, and parameters
    that are not at an optimum. The other arguments are those of `evaluate`.

    Args:
        steps: How long compjax's estimates settle before its gradient is averaged
            over one pass. It is rounded up to whole passes.
    """
    passes = Passes(loss_fn, params, batches, has_aux, progress)
    found = passes.examine()
    if found.problem:
        result = Diagnosis(math.nan, math.nan, True, found.problem)
    else:
        plain, ours = _errors(passes, steps)
        unmarked, rate = False if found.checked else None, ordered_rate(passes)
        verdict = _verdict(plain, ours, unmarked, passes.ragged, rate)
        if found.random:
            verdict = (
                f"The marker at {found.random} has an input that depends on a random "
                "draw common to the batch's rows. Its estimate averages over the draws "
                "before the loss sees it, which is another objective than one draw on "
                "all the data. If that is not meant, draw once, outside the loss. For "
                f"the averaged objective: {verdict}"
            )
        result = Diagnosis(plain, ours, unmarked, verdict, rate)
    print(result)
    return result


def _add_plain(kernel: Kernel, params: Any, batch: Any, total: Any) -> Any:
    return optax.tree.add(total, kernel.plain_gradient(params, batch)), None


def _add_ours(kernel: Kernel, params: Any, batch: Any, sums: Any) -> Any:
    estimator = gradient_estimator(kernel.loss_fn, has_aux=kernel.has_aux)
    _, grads, state = estimator.value_and_grad(params, batch, sums[1])
    return (optax.tree.add(sums[0], grads), state), None


def _errors(passes: Passes, steps: int) -> tuple[float, float]:
    """The relative errors of the average plain gradient, and of ours."""
    params, (_, truth) = passes.params, passes.value_and_grad()
    zeros = passes.first.zeros(params)[1]
    plain, _ = passes.fold("plain gradient", _add_plain, params, zeros)
    state = init_state(passes.first.program.markers)
    for _ in range(math.ceil(steps / passes.size) + 1):
        label = "compjax's gradient"
        (ours, state), _ = passes.fold(label, _add_ours, params, (zeros, state))

    def error(total: Any) -> float:
        distance = optax.tree.norm(optax.tree.add_scale(truth, -1 / passes.size, total))
        return float(distance / optax.tree.norm(truth))

    return error(plain), error(ours)


def _verdict(
    plain: float, ours: float, unmarked: bool | None, ragged: bool, rate: float | None
) -> str:
    if not math.isfinite(ours):
        return (
            "The true gradient is 0 or not finite at these parameters, so nothing can "
            "be compared. Check the data for NaN, and try other parameters."
        )
    if plain < _NEGLIGIBLE and unmarked is None:
        advice = "That holds only if every mean over examples is marked."
    elif plain < _NEGLIGIBLE:
        advice = (
            "The plain gradient will do here. Check again late in training, when its "
            "bias matters most."
        )
    elif rate is not None or not ours > plain / 3:  # A plain gradient of NaN does too.
        advice = "Use compjax: plain mini-batch training minimises something else."
    elif ragged:
        advice = (
            "The batches differ in size, and at a high rate a short one counts almost "
            "as much as any other. Pass a lower rate=, or batches of one size."
        )
    else:
        advice = (
            "compjax's figure may be noise, as it is an average over one pass. Try "
            "more batches, or more steps."
        )
    if rate is not None:
        advice += (
            " The batches come in order, and the default rate follows them. Shuffle "
            f"them, or if the data set is fixed, pass rate=1/{round(1 / rate)} and use "
            "a small learning rate."
        )
    if unmarked is None:
        advice += (
            " Unmarked means were not looked for, as no array of the batch seems to "
            "hold rows. Say where they are with compjax.mark(loss_fn, in_axes)."
        )
    return (
        f"The average plain gradient is {plain:.1%} from the true one, and compjax's "
        f"is {ours:.1%}. {advice}"
    )
