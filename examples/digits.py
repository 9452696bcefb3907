"""scikit-learn's handwritten digits (Alpaydin and Kaynak, CC BY 4.0), with inputs and labels in separate files."""

from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits


def write(folder: Path) -> dict[str, list[Path]]:
    """Every fifth digit is held out. In a deployment, each end gets one file of each pair."""
    digits = load_digits()
    ids = np.arange(len(digits.target))
    folder.mkdir(parents=True, exist_ok=True)
    files = {}
    for split, rows in (("train", ids[ids % 5 > 0]), ("eval", ids[ids % 5 == 0])):
        files[f"data.{split}"] = inputs, labels = [folder / f"{split}-{kind}.npz" for kind in ("inputs", "labels")]
        np.savez(inputs, ids=rows, images=digits.images[rows, None].astype(np.float32) / 16)
        np.savez(labels, ids=rows, labels=digits.target[rows].astype(np.int32))
    return files
