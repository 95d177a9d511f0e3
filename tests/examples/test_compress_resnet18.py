import jax
import numpy as np
from PIL import Image

from benchmarks.scripts import example


def test_the_pretrained_weights_know_a_uniform():
    script = example("compress_resnet18")
    image = np.float32(Image.open(script.pictures(None)[-1]).resize((224, 224))) / 255
    x = (image[None] - script.MEAN) / script.DEVIATION
    logits = jax.jit(script.ResNet18().apply)(script.pretrained(), x)
    assert 652 in jax.lax.top_k(logits[0], 3)[1].tolist()  # Of the 1,000 classes of ImageNet.
