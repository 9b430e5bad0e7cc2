"""The built-in networks and the default augmentation in PyTorch."""

import math
from itertools import pairwise

import torch
from torch import nn
from torch.nn.functional import cross_entropy, pad

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cudnn.benchmark = True


class _CenteredConv3d(nn.Conv3d):
    def forward(self, maps):
        centered, others = self.weight.tensor_split([3 * self.out_channels // 4])
        weight = torch.cat([centered - centered.mean((2, 3, 4), keepdim=True), others])
        return self._conv_forward(maps, weight, self.bias)


def _build_published_layers(shape, config, channel_count):
    """Pooling before the ReLU gives the same function, and is faster."""
    has_third_block = math.prod((size - 14) // 8 for size in shape) >= 256
    layers, widths = [], config.widths or (8, 16, 32)[: 2 + has_third_block]
    for c_in, c_out in pairwise((channel_count, *widths)):
        layer = _CenteredConv3d if config.center_filters and not layers else nn.Conv3d
        layers += [layer(c_in, c_out, 3), nn.MaxPool3d(2), nn.ReLU(True), nn.BatchNorm3d(c_out)]
        shape = [(size - 2) // 2 for size in shape]
    dense = nn.Linear(widths[-1] * math.prod(shape), 64)
    return [*layers, nn.Flatten(), dense, nn.ReLU(True), nn.Linear(64, 3)]


def _build_conv_norm(c_in, c_out, size=3, stride=1):
    convolution = nn.Conv3d(c_in, c_out, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm3d(c_out))


def _build_pooling_blocks(*widths, stride=1):
    return [
        layer
        for pair in pairwise(widths)
        for layer in (
            _build_conv_norm(*pair, stride=stride),
            nn.MaxPool3d(2, padding=0, ceil_mode=True),
            nn.ReLU(True),
        )
    ]


def _build_average_head(width):
    return [nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(width, 3)]


class _ResidualBlock(nn.Module):
    def __init__(self, c_in, c_out):
        super().__init__()
        stride = 1 if c_in == c_out else 2
        first, second = _build_conv_norm(c_in, c_out, 3, stride), _build_conv_norm(c_out, c_out)
        self.residual = nn.Sequential(first, nn.ReLU(True), second)
        self.shortcut = nn.Identity() if stride == 1 else _build_conv_norm(c_in, c_out, 1, stride)

    def forward(self, maps):
        return (self.residual(maps) + self.shortcut(maps)).relu_()


def build_network(shape, config, layout=torch.channels_last_3d):
    """Return the network of `config` for volumes of `shape`, (D, H, W) or (C, D, H, W)."""
    name, channel_count, grid = config.network, math.prod(shape[:-3]), shape[-3:]
    if name == "published":
        layers = _build_published_layers(grid, config, channel_count)
    elif name == "conv5_fc3":
        feature_count = 128 * math.prod(-(-size // 32) for size in grid)
        layers = [*_build_pooling_blocks(channel_count, 8, 16, 32, 64, 128), nn.Flatten()]
        layers += [nn.Linear(feature_count, 1300), nn.ReLU(True), nn.Linear(1300, 50)]
        layers += [nn.ReLU(True), nn.Linear(50, 3)]
    elif name == "sfcn":
        layers = _build_pooling_blocks(channel_count, 32, 64, 128, 256, 256)
        layers += [_build_conv_norm(256, 64, 1), nn.ReLU(True), *_build_average_head(64)]
    else:
        layers = _build_pooling_blocks(channel_count, 64, stride=2)
        layers += [_ResidualBlock(*pair) for pair in pairwise((64, 64, 128, 256, 512))]
        layers += _build_average_head(512)
    return nn.Sequential(*layers).to(DEVICE, memory_format=layout)


def augment_batch(padded_volumes, indices):
    """Flip, shift and change the contrast of the scans at `indices`, which are padded by 1."""
    count, shape = len(indices), [size - 2 for size in padded_volumes.shape[-3:]]
    starts = torch.randint(3, (count, 3), device=DEVICE)
    is_flipped = torch.rand(count, device=DEVICE) < 0.5
    if DEVICE == "cuda":
        z, y, x = (starts[:, i, None] + torch.arange(n, device=DEVICE) for i, n in enumerate(shape))
        x = torch.where(is_flipped[:, None], x.flip(1), x)
        batch = padded_volumes[
            indices.view(-1, 1, 1, 1), z[:, :, None, None], y[:, None, :, None], x[:, None, None]
        ]
    else:  # Slices are several times faster than a gather.
        crops = [
            padded_volumes[index, z : z + shape[0], y : y + shape[1], x : x + shape[2]]
            for index, (z, y, x) in zip(indices.tolist(), starts.tolist(), strict=True)
        ]
        pairs = zip(crops, is_flipped.tolist(), strict=True)
        batch = torch.stack([crop.flip(-1) if flips else crop for crop, flips in pairs])
    gain, curvature = torch.randn(2, count, 1, 1, 1, device=DEVICE)
    gain, curvature = (0.1 * gain).exp(), 0.15 * curvature
    return batch * torch.addcmul(gain * (1 + curvature), -gain * curvature, batch)


def build_steps(shape, config, variant):
    """Return (a training step, an inference step) for `config`, which do not wait for a GPU."""
    layout = torch.contiguous_format if variant == "eager" else torch.channels_last_3d
    model = build_network(shape, config, layout)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    forward = torch.compile(model, dynamic=False) if variant == "compiled" else model
    indices = torch.arange(config.batch_size, device=DEVICE)
    volumes = torch.rand(len(indices), math.prod(shape[:-3]), *shape[-3:], device=DEVICE)
    inputs, padded_volumes = volumes.to(memory_format=layout), pad(volumes[:, 0], (1,) * 6)
    is_bfloat16 = config.precision == "bfloat16"

    def run_training_step():
        model.train()
        optimizer.zero_grad()
        batch = augment_batch(padded_volumes, indices)[:, None] if config.augment else inputs
        with torch.autocast(DEVICE, torch.bfloat16, is_bfloat16):
            loss = cross_entropy(forward(batch.to(memory_format=layout)), indices % 3)
        loss.backward()
        optimizer.step()
        return loss.detach()

    def run_inference_step():
        model.eval()
        with torch.no_grad(), torch.autocast(DEVICE, torch.bfloat16, is_bfloat16):
            return forward(inputs)

    return run_training_step, run_inference_step
