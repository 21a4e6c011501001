"""Prints the float32 coefficients of `normal_cdf` in backends/common/activations.cuh. Needs scipy."""

import numpy as np
from scipy.optimize import linprog
from scipy.special import log_ndtr

DEGREE, END = 10, 6.0


def main() -> None:
    x = np.linspace(1e-4, END, 3000)
    # The rounding of x already costs the tail 1 + x^2 units. Past 4 the tail is small enough to be allowed more.
    allowed = (1 + x * x) * np.exp(0.6 * np.maximum(x - 4, 0))
    powers = np.arange(1, DEGREE + 1)
    basis, triangle = np.linalg.qr((x[:, None] / END) ** powers / allowed[:, None])
    target = (log_ndtr(-x) / np.log(2) + 1) / allowed
    # The linear program only corrects the least-squares fit, whose errors are under the solver's tolerance.
    residual = target - basis @ (basis.T @ target)
    unit, ones = abs(residual).max(), np.ones((len(x), 1))
    bounds = np.block([[basis, -ones], [-basis, -ones]]), np.r_[residual, -residual] / unit
    correction = linprog([0] * DEGREE + [1], *bounds, bounds=(None, None)).x[:-1]
    coefficients = np.linalg.solve(triangle, basis.T @ target + unit * correction) / END**powers
    print(*(f"{value:.9g}" for value in coefficients[::-1].astype(np.float32)), -1, sep=", ")


if __name__ == "__main__":
    main()
