"""Optimise the full-data value of a loss with nested means, from tiny batches."""

import importlib
from types import ModuleType

from compjax import losses
from compjax._exact.answers import calibrate, evaluate, exact_value_and_grad
from compjax._exact.diagnosis import Diagnosis, diagnose
from compjax._mark.marked import mark, per_batch
from compjax._markers.covariance import Covariance, covariance
from compjax._markers.functions import (
    compose,
    logmeanexp,
    mean,
    moments,
    standardize,
    track,
)
from compjax._markers.input_grad import input_grad
from compjax._saved.restore import restore
from compjax._sweep.grid import Sweep, sweep
from compjax._tracking.estimates import Estimate
from compjax._tracking.estimator import GradientEstimator, gradient_estimator
from compjax._tracking.inspection import summary, with_estimates
from compjax._tracking.state import CompositionalState, find_state
from compjax._tracking.surrogate import surrogate
from compjax._tracking.transform import compositional_grad, mcsgd

__version__ = "0.1.0.dev0"

__all__ = [
    "CompositionalState",
    "Covariance",
    "Diagnosis",
    "Estimate",
    "GradientEstimator",
    "Sweep",
    "calibrate",
    "compose",
    "compositional_grad",
    "covariance",
    "diagnose",
    "evaluate",
    "exact_value_and_grad",
    "find_state",
    "gradient_estimator",
    "input_grad",
    "logmeanexp",
    "losses",
    "mark",
    "mcsgd",
    "mean",
    "moments",
    "per_batch",
    "restore",
    "standardize",
    "summary",
    "surrogate",
    "sweep",
    "track",
    "with_estimates",
]


def __getattr__(name: str) -> ModuleType:
    """Imports a framework's module, and the framework, on first use."""
    if name in ("equinox", "linen", "nnx"):
        return importlib.import_module(f"compjax.{name}")
    raise AttributeError(f"module 'compjax' has no attribute {name!r}")
