import gzip
import struct

import numpy as np
import pytest

from examples import image_data

IMAGES = np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), np.uint8)
LABELS = np.uint8([3, 0, 9, 1])


def write_idx(folder, suffix="", dash="-"):
    for split in ("train", "t10k"):
        for kind, array in (("images", IMAGES[..., 0]), ("labels", LABELS)):
            data = (
                struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()
            )
            path = folder / f"{split}-{kind}{dash}idx{array.ndim}-ubyte{suffix}"
            path.write_bytes(gzip.compress(data) if suffix else data)


def write_cifar(folder):
    planes = [b"".join(image[..., colour].tobytes() for colour in range(3)) for image in IMAGES]
    data = b"".join(bytes([label]) + image for label, image in zip(LABELS, planes, strict=True))
    for name in [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]:
        (folder / f"{name}.bin").write_bytes(data)


@pytest.mark.parametrize(
    ("write", "images"),
    [
        (write_idx, IMAGES[..., :1]),
        (lambda folder: write_idx(folder, ".gz"), IMAGES[..., :1]),
        (lambda folder: write_idx(folder, dash="."), IMAGES[..., :1]),
        (write_cifar, IMAGES),
    ],
)
def test_formats(tmp_path, write, images):
    write(tmp_path)
    train, test = image_data.load(tmp_path)
    assert len(train.labels) == (20 if write is write_cifar else 4)
    np.testing.assert_array_equal(test.labels, LABELS)
    np.testing.assert_allclose(test.images, (images - images.mean()) / images.std(), atol=1e-5)


@pytest.mark.parametrize("write", [write_idx, lambda folder: write_idx(folder, ".gz"), write_cifar])
def test_a_short_or_missing_file_is_named(tmp_path, write):
    with pytest.raises(ValueError, match="holds neither"):
        image_data.load(tmp_path)
    write(tmp_path)
    path = min(tmp_path.iterdir())
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=path.name):
        image_data.load(tmp_path)
    path.unlink()
    with pytest.raises(ValueError, match=path.stem):
        image_data.load(tmp_path)
