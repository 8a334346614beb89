"""Optimise the full-data value of a loss with nested means, from tiny batches."""

import importlib
from types import ModuleType

from compjax import losses
from compjax.diagnosis import Diagnosis, diagnose
from compjax.estimator import GradientEstimator, gradient_estimator
from compjax.exact import calibrate, evaluate, exact_value_and_grad
from compjax.inspection import summary, with_estimates
from compjax.markers import compose, logmeanexp, mean, moments, standardize, track
from compjax.state import CompositionalState, Estimate, find_state
from compjax.sweep import Sweep, sweep
from compjax.transform import compositional_grad, mcsgd

__version__ = "0.1.0.dev0"

__all__ = [
    "CompositionalState",
    "Diagnosis",
    "Estimate",
    "GradientEstimator",
    "Sweep",
    "calibrate",
    "compose",
    "compositional_grad",
    "diagnose",
    "evaluate",
    "exact_value_and_grad",
    "find_state",
    "gradient_estimator",
    "logmeanexp",
    "losses",
    "mcsgd",
    "mean",
    "moments",
    "standardize",
    "summary",
    "sweep",
    "track",
    "with_estimates",
]


def __getattr__(name: str) -> ModuleType:
    """Imports a framework's module, and the framework, on first use."""
    if name in ("equinox", "linen", "nnx"):
        return importlib.import_module(f"compjax.{name}")
    raise AttributeError(f"module 'compjax' has no attribute {name!r}")
