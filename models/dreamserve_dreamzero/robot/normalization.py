"""Between the robot's units and the model's."""

from dataclasses import dataclass

import numpy as np

# The two statistics that each mode uses.
MODES = {
    "q99": ("q01", "q99"),
    "min_max": ("min", "max"),
    "mean_std": ("mean", "std"),
    "scale": ("min", "max"),  # for state only: the training code has no inverse
    "binary": ("min", "max"),
    "none": ("min", "max"),
}


@dataclass(frozen=True)
class Normalizer:
    mode: str
    statistics: tuple[tuple[float, ...], ...]  # (2, width), as MODES names them

    @property
    def width(self) -> int:
        return len(self.statistics[0])

    def forward(self, x: np.ndarray) -> np.ndarray:
        a, b = np.array(self.statistics, np.float32)
        with np.errstate(divide="ignore", invalid="ignore"):  # columns without a range take the other branch
            match self.mode:
                case "q99":
                    return np.where(a != b, 2 * ((x - a) / (b - a)) - 1, x).clip(-1, 1)
                case "min_max":
                    return np.where(a != b, 2 * ((x - a) / (b - a)) - 1, 0).clip(-1, 1)
                case "mean_std":
                    return np.where(b != 0, (x - a) / b, x)
                case "scale":
                    largest = np.maximum(abs(a), abs(b))
                    return np.where(largest != 0, x / largest, 0)
                case "binary":
                    return (x > 0.5).astype(np.float32)
        return x

    def inverse(self, x: np.ndarray) -> np.ndarray:
        a, b = np.array(self.statistics, np.float32)
        match self.mode:
            case "q99" | "min_max":
                return (x + 1) / 2 * (b - a) + a
            case "mean_std":
                return x * b + a
            case "binary":
                return np.where(np.isfinite(x), x > 0.5, x)  # a NaN must not pass for an open gripper
        return x
