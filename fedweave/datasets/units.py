"""Numbers the units of privacy: subjects, and examples that have none."""

import numpy as np
from numpy.typing import NDArray


def number_units(subjects: NDArray[np.uint64]) -> NDArray[np.int64]:
    """Number each example's subject from 0. An example without one is a unit of its own."""
    own = np.where(subjects == 0, np.arange(1, len(subjects) + 1, dtype=np.uint64), 0)
    return np.unique(np.column_stack([subjects, own]), axis=0, return_inverse=True)[1].ravel()
