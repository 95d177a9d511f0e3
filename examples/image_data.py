"""Image data: scikit-learn's digits, IDX files (Fashion-MNIST) and CIFAR-10's binary files."""

import gzip
import math
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

CIFAR_RECORD = 1 + 3 * 32 * 32
CLASSES = 10


class Split(NamedTuple):
    images: np.ndarray  # [count, height, width, channels]
    labels: np.ndarray  # [count]


def load(directory: Path | None = None) -> tuple[Split, Split]:
    """Returns the training and test splits, standardised by the training split's statistics.

    Raises:
      ValueError: if the folder holds neither format, or a file is missing or damaged.
    """
    if directory is None:
        train, test = _digits()
    elif not directory.is_dir():
        raise ValueError(f"{directory} is not a folder.")
    elif any(directory.glob("*idx[13]-ubyte*")):
        train, test = _idx_split(directory, "train"), _idx_split(directory, "t10k")
    elif any(directory.glob("*_batch*.bin")):
        train = _cifar_split([directory / f"data_batch_{i}.bin" for i in range(1, 6)])
        test = _cifar_split([directory / "test_batch.bin"])
    else:
        raise ValueError(
            f"{directory} holds neither IDX files (train-images-idx3-ubyte.gz, ...) "
            "nor CIFAR-10's binary files (data_batch_1.bin, ...)."
        )
    if (label := max(train.labels.max(), test.labels.max())) >= CLASSES:
        raise ValueError(f"{directory} has the label {label}; expected 0 to {CLASSES - 1}.")
    mean, std = np.float32(train.images.mean()), np.float32(train.images.std())

    def standardise(split: Split) -> Split:
        return Split((split.images.astype(np.float32) - mean) / std, split.labels.astype(np.int32))

    return standardise(train), standardise(test)


def _digits() -> tuple[Split, Split]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images, labels = digits.images[..., None], digits.target
    test = np.arange(len(labels)) % 5 == 0
    return Split(images[~test], labels[~test]), Split(images[test], labels[test])


def _read(path: Path) -> bytes:
    try:
        return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"Cannot read {path}: {error}") from error


def _idx(directory: Path, stem: str, rank: int) -> np.ndarray:
    # Mirrors name these files with "-idx" or ".idx", and ship them gzipped or not.
    paths = sorted(p for p in directory.glob(f"{stem}[-.]idx{rank}-ubyte*") if p.is_file())
    if not paths:
        raise ValueError(f"{directory} lacks {stem}-idx{rank}-ubyte or its .gz.")
    data, header = _read(paths[0]), 4 + 4 * rank
    if len(data) < header or data[:4] != bytes([0, 0, 8, rank]):
        raise ValueError(f"{paths[0]} is not an IDX file of bytes with {rank} axes.")
    shape = np.frombuffer(data, ">u4", rank, offset=4).tolist()
    if len(data) - header != math.prod(shape) or 0 in shape:
        raise ValueError(f"{paths[0]} has {len(data) - header} bytes for the shape {shape}.")
    return np.frombuffer(data, np.uint8, offset=header).reshape(shape)


def _idx_split(directory: Path, name: str) -> Split:
    images, labels = _idx(directory, f"{name}-images", 3), _idx(directory, f"{name}-labels", 1)
    if len(images) != len(labels):
        raise ValueError(f"{directory} has {len(images)} {name} images but {len(labels)} labels.")
    return Split(images[..., None], labels)


def _cifar_split(paths: list[Path]) -> Split:
    batches = []
    for path in paths:
        data = _read(path)
        if not data or len(data) % CIFAR_RECORD:
            raise ValueError(f"{path} is not a whole number of {CIFAR_RECORD}-byte records.")
        batches.append(np.frombuffer(data, np.uint8).reshape(-1, CIFAR_RECORD))
    records = np.concatenate(batches)
    return Split(records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), records[:, 0])
