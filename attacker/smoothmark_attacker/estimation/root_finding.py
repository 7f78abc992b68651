"""Online root finding: estimate the parameter at which residuals sum to zero over the positions of a run."""

import numpy as np

MIN_RESIDUAL_RANGE = 1e-6  # Residual sums that vary by less over the grid do not locate the root.


class GridRootFinder:
    """Interpolates the root on `grid`, or returns `default` without data. Residuals must decrease along the grid."""

    def __init__(self, grid: np.ndarray, default: float) -> None:
        self.grid, self._default = grid, default
        self.residual_sums = np.zeros(len(grid))

    def add_residuals(self, residuals: np.ndarray) -> None:
        """Add one position's [grid] residuals."""
        self.residual_sums = self.residual_sums + residuals

    @property
    def root(self) -> float:
        if np.ptp(self.residual_sums) < MIN_RESIDUAL_RANGE:
            return self._default
        return float(np.interp(0, np.maximum.accumulate(-self.residual_sums), self.grid))
