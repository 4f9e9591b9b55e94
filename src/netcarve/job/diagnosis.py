"""diagnosis.json: which classes a model confuses, and the mistakes that it is surest of."""

from pathlib import Path

import numpy as np

from netcarve.data.dataset import Split


def write_diagnosis(path: Path, probabilities: np.ndarray, split: Split, name: str) -> None:
    pass
