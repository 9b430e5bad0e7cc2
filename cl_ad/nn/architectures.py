"""Networks from the neuroimaging literature, and the registry behind `TrainConfig.network`.

Each has its published widths, so `TrainConfig.widths`, `readout` and `dense` do not apply.
Convolutions and pools are padded, so that any volume shape is valid.
"""

from itertools import pairwise
from math import prod

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float

from cl_ad.config import TrainConfig
from cl_ad.nn.conv_norm import ConvNorm
from cl_ad.nn.conv_padded import FeatureMaps
from cl_ad.nn.convnet import ConvNet, Mask, Network, Shape, count_channels, move_channels_last
from cl_ad.nn.sharding import replicate

VolumeBatch = Float[Array, "batch *channels D H W"]
Outputs = Float[Array, "batch classes"]


class _PoolingBlocks(nnx.Module):
    """Convolution, batch norm, max-pool and ReLU, once for each width."""

    def __init__(self, shape: Shape, widths: tuple[int, ...], rngs: nnx.Rngs) -> None:
        pairs = pairwise((count_channels(shape), *widths))
        self.layers = nnx.List([ConvNorm(*pair, rngs) for pair in pairs])

    def __call__(self, volumes: VolumeBatch, mask: Mask) -> FeatureMaps:
        maps = move_channels_last(volumes)
        for layer in self.layers:
            maps = nnx.relu(layer.apply_with_pool(maps, mask))
        return maps


class Conv5FC3(nnx.Module):
    """Five blocks and three dense layers (Wen et al. 2020). Arguments as `ConvNet`."""

    def __init__(self, shape: Shape, n_classes: int, config: TrainConfig, rngs: nnx.Rngs) -> None:
        self.blocks = _PoolingBlocks(shape, (8, 16, 32, 64, 128), rngs)
        self.dropout = nnx.Dropout(config.dropout, rngs=rngs)
        feature_count = 128 * prod(-(-size // 32) for size in shape[-3:])
        self.first = nnx.Linear(feature_count, 1300, rngs=rngs)
        self.second = nnx.Linear(1300, 50, rngs=rngs)
        self.head = nnx.Linear(50, n_classes, rngs=rngs)

    def __call__(self, volumes: VolumeBatch, mask: Mask) -> Outputs:
        features = self.dropout(self.blocks(volumes, mask).reshape(len(volumes), -1))
        return self.head(nnx.relu(self.second(nnx.relu(self.first(replicate(features))))))


class SFCN(nnx.Module):
    """The simple fully convolutional network of Peng et al. (2021). Arguments as `ConvNet`."""

    def __init__(self, shape: Shape, n_classes: int, config: TrainConfig, rngs: nnx.Rngs) -> None:
        self.blocks = _PoolingBlocks(shape, (32, 64, 128, 256, 256), rngs)
        self.bottleneck = ConvNorm(256, 64, rngs, size=1)
        self.dropout = nnx.Dropout(config.dropout, rngs=rngs)
        self.head = nnx.Linear(64, n_classes, rngs=rngs)

    def __call__(self, volumes: VolumeBatch, mask: Mask) -> Outputs:
        maps = nnx.relu(self.bottleneck(self.blocks(volumes, mask), mask))
        return self.head(self.dropout(maps.mean((1, 2, 3), jnp.float32)))


class _ResidualBlock(nnx.Module):
    """Two convolutions and a shortcut. A change of width halves the resolution."""

    def __init__(self, c_in: int, c_out: int, rngs: nnx.Rngs) -> None:
        stride = 1 if c_in == c_out else 2
        self.first = ConvNorm(c_in, c_out, rngs, stride=stride)
        self.second = ConvNorm(c_out, c_out, rngs)
        self.shortcut = None if stride == 1 else ConvNorm(c_in, c_out, rngs, 1, stride)

    def __call__(self, maps: FeatureMaps, mask: Mask) -> FeatureMaps:
        residual = self.second(nnx.relu(self.first(maps, mask)), mask)
        return nnx.relu(residual + (maps if self.shortcut is None else self.shortcut(maps, mask)))


class ResNet(nnx.Module):
    """A 3-D ResNet-10 (He et al. 2016) with a 3x3x3 stem. Arguments as `ConvNet`."""

    def __init__(self, shape: Shape, n_classes: int, config: TrainConfig, rngs: nnx.Rngs) -> None:
        widths = (64, 64, 128, 256, 512)
        self.stem = ConvNorm(count_channels(shape), widths[0], rngs, stride=2)
        self.blocks = nnx.List([_ResidualBlock(*pair, rngs) for pair in pairwise(widths)])
        self.dropout = nnx.Dropout(config.dropout, rngs=rngs)
        self.head = nnx.Linear(widths[-1], n_classes, rngs=rngs)

    def __call__(self, volumes: VolumeBatch, mask: Mask) -> Outputs:
        maps = nnx.relu(self.stem.apply_with_pool(move_channels_last(volumes), mask))
        for block in self.blocks:
            maps = block(maps, mask)
        return self.head(self.dropout(maps.mean((1, 2, 3), jnp.float32)))


NETWORKS: dict[str, Network] = {
    "published": ConvNet,
    "conv5_fc3": Conv5FC3,
    "sfcn": SFCN,
    "resnet": ResNet,
}
