"""Drives SciPy's L-BFGS with exact gradients of a loss that is read in batches.

python lbfgs.py
"""

import jax
import numpy as np
import scipy.optimize
from sksurv.datasets import load_flchain
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.util import Surv

import compjax


def main():
    table, outcome = load_flchain()
    x = np.stack([table["age"] / 10, table["sex"] == "M", np.log(table["kappa"])], 1)
    years, died = (outcome["futime"] // 365).astype(int), outcome["death"]
    batches = [  # The last one is smaller.
        tuple(column[first : first + 1000] for column in (x, years, died))
        for first in range(0, len(x), 1000)
    ]

    def loss(w, batch):
        grid = np.arange(years.max() + 1)
        return compjax.losses.cox(batch[0] @ w, *batch[1:], grid=grid, size=len(x))

    def objective(w):
        with jax.enable_x64():  # A line search needs the precision.
            return jax.device_get(compjax.exact_value_and_grad(loss, w, batches))

    options = {"ftol": 1e-14, "gtol": 1e-8}
    fit = scipy.optimize.minimize(
        objective, np.zeros(3), jac=True, method="L-BFGS-B", options=options
    )
    peer = CoxPHSurvivalAnalysis().fit(x, Surv.from_arrays(died, years + 1))
    print(f"Cox coefficients after {fit.nfev} evaluations:", fit.x.round(4))
    print("scikit-survival's, from all rows at once:", peer.coef_.round(4))
    return np.abs(fit.x - peer.coef_).max()


if __name__ == "__main__":
    main()
