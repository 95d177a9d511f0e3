"""A CIFAR-style ResNet in plain Linen. It knows nothing of jaxcomp."""

import functools

import flax.linen as nn
import jax


class ResNet(nn.Module):
    """Three stages of residual blocks: ResNet-8 with one block each, ResNet-20 with three."""

    blocks: int = 1
    widths: tuple[int, ...] = (16, 32, 64)
    classes: int = 10

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        conv = functools.partial(nn.Conv, use_bias=False)
        norm = functools.partial(nn.BatchNorm, use_running_average=not train, momentum=0.9)

        x = nn.relu(norm()(conv(self.widths[0], (3, 3))(x)))
        for stage, width in enumerate(self.widths):
            for block in range(self.blocks):
                stride = 2 if stage > 0 and block == 0 else 1
                y = nn.relu(norm()(conv(width, (3, 3), stride)(x)))
                y = norm()(conv(width, (3, 3))(y))
                if stride > 1:
                    x = norm()(conv(width, (1, 1), stride)(x))
                x = nn.relu(x + y)
        return nn.Dense(self.classes)(x.mean(axis=(1, 2)))
