"""How sure a mean is. The rows of an episode are alike, so only episodes count as independent."""

import numpy as np

CONFIDENCE = 0.95


def interval(sums: np.ndarray, rows: np.ndarray) -> np.ndarray | None:
    """(2, columns) around the mean over all rows, from each episode's sums (episodes, columns) and length (episodes,).

    It is a jackknife over episodes, which for equal lengths is Student's interval. The confidence is for all columns
    together (Bonferroni), or one of twenty would stand out by chance in most comparisons.
    """
    episodes, columns = sums.shape
    if episodes < 2:
        return None
    without_each = (sums.sum(axis=0) - sums) / (rows.sum() - rows)[:, None]
    error = np.sqrt((episodes - 1) * without_each.var(axis=0))
    effective = rows.sum() ** 2 / (rows**2).sum()  # Kish's count of episodes: a few long ones outweigh the rest
    reach = student_t(1 - (1 - CONFIDENCE) / columns, max(effective - 1, 1)) * error
    return sums.sum(axis=0) / rows.sum() + np.array([-reach, reach])


def student_t(probability: float, degrees: float) -> float:
    """The bound that |t| stays within. With t = sqrt(degrees) tan(a), the density of a is cos(a) ** (degrees - 1)."""
    edges = np.linspace(0, np.pi / 2, 20_001)
    mass = np.append(0, np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (degrees - 1)))
    return float(np.sqrt(degrees) * np.tan(np.interp(probability * mass[-1], mass, edges)))
