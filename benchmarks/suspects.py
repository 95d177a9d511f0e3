"""What `find_suspects` lists at each threshold, for several kinds and shares of wrong labels.

python -m benchmarks.suspects DIR
"""

import argparse
from pathlib import Path

import numpy as np

import jaxcomp
from benchmarks.scripts import example

EXAMPLES, THRESHOLDS = 10_000, (None, 1, 3, 5)
NOISE = ("any", 0.02), ("any", 0.1), ("any", 0.3), ("next", 0.1), ("next", 0.3)
qat, image_data = example("coreset_qat"), example("image_data")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path)
    images, truth = (part[:EXAMPLES] for part in image_data.load(parser.parse_args().data)[0])
    print(f"Recall / precision, in %, at the default threshold and at {THRESHOLDS[1:]}")
    for kind, share in NOISE:
        rng, labels = np.random.default_rng(0), truth.copy()
        wrong = rng.choice(len(labels), int(share * len(labels)), replace=False)
        labels[wrong] += rng.integers(1, image_data.CLASSES, len(wrong)) if kind == "any" else 1
        data = image_data.Split(images, labels % image_data.CLASSES)
        logits = jaxcomp.Teacher(qat.ConvNet().apply, qat.train_float(data, 0)).predict(images)
        cells = [f"{share:.0%}, to {kind} class"]
        for threshold in THRESHOLDS:
            listed = jaxcomp.coreset.find_suspects(logits, *data, threshold=threshold).indices
            found = 100 * np.isin(listed, wrong).sum()
            cells.append(f"{found / len(wrong):.0f} / {found / len(listed):.0f}")
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
