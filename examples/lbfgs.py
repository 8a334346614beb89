"""Drives SciPy's L-BFGS with exact gradients of a loss that is read in batches.

python -m examples.lbfgs
"""

import jax
import numpy as np
import scipy.optimize

import compjax
from benchmarks import problems


def main():
    problem = problems.cox()
    rows = len(problem.data[0])
    batches = [  # The last one is smaller.
        tuple(x[first : first + 1000] for x in problem.data)
        for first in range(0, rows, 1000)
    ]

    def objective(w):
        with jax.enable_x64():  # A line search needs the precision.
            return jax.device_get(
                compjax.exact_value_and_grad(problem.loss, w, batches)
            )

    options = {"ftol": 1e-14, "gtol": 1e-8}
    fit = scipy.optimize.minimize(
        objective, problem.start, jac=True, method="L-BFGS-B", options=options
    )
    print(f"Cox coefficients after {fit.nfev} evaluations:", fit.x.round(4))
    print("scikit-survival's, from all rows at once:", problem.solution.round(4))
    return np.abs(fit.x - problem.solution).max()


if __name__ == "__main__":
    main()
