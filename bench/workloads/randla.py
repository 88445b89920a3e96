"""RandLA-Net, for point-cloud segmentation. Features are (batch, channels, points, 1)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from workloads.base import Batch, Blocks, Workload

NEIGHBOURS = 16
CLASSES = 19
LEVELS = 4


def mlp(inputs: int, outputs: int, *, activate: bool = True, transposed: bool = False) -> nn.Module:
    convolution = nn.ConvTranspose2d if transposed else nn.Conv2d
    layers = [convolution(inputs, outputs, 1), nn.BatchNorm2d(outputs, eps=1e-6, momentum=0.01)]
    return nn.Sequential(*layers, *([nn.LeakyReLU(0.2, inplace=True)] if activate else []))


def gather_points(features: Tensor, indices: Tensor) -> Tensor:
    """(batch, channels, points, 1) and (batch, rows, k) give (batch, channels, rows, k)."""
    expanded = features.expand(-1, -1, -1, indices.size(2))
    return expanded.gather(2, indices.unsqueeze(1).expand(-1, features.size(1), -1, -1))


class AttentivePooling(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.score = nn.Linear(inputs, inputs)
        self.mlp = mlp(inputs, outputs)

    def forward(self, features: Tensor, code: Tensor, neighbours: Tensor) -> Tensor:
        joined = torch.cat([gather_points(features, neighbours), code], dim=1)
        scores = self.score(joined.permute(0, 2, 3, 1)).softmax(dim=2).permute(0, 3, 1, 2)
        pooled: Tensor = self.mlp((scores * joined).sum(dim=3, keepdim=True))
        return pooled


class LocalAggregation(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.narrow = mlp(inputs, width // 2)
        self.encode = mlp(10, width // 2)
        self.pool = AttentivePooling(width, width // 2)
        self.encode_again = mlp(width // 2, width // 2)
        self.pool_again = AttentivePooling(width, width)
        self.widen = mlp(width, 2 * width, activate=False)
        self.shortcut = mlp(inputs, 2 * width, activate=False)

    def forward(self, features: Tensor, xyz: Tensor, neighbours: Tensor) -> Tensor:
        around = gather_points(xyz, neighbours)
        centre = xyz.expand_as(around)
        offset = centre - around
        distance = offset.square().sum(dim=1, keepdim=True).sqrt()
        code = self.encode(torch.cat([distance, offset, centre, around], dim=1))
        pooled = self.pool(self.narrow(features), code, neighbours)
        pooled = self.pool_again(pooled, self.encode_again(code), neighbours)
        return functional.leaky_relu(self.widen(pooled) + self.shortcut(features), 0.2)


class RandLaNet(Blocks):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Linear(3, 8)
        self.stem_norm = nn.Sequential(nn.BatchNorm2d(8), nn.LeakyReLU(0.2, inplace=True))
        shapes = [(8, 16), (32, 64), (128, 128), (256, 256)]
        self.encoder = nn.ModuleList(LocalAggregation(*shape) for shape in shapes)
        self.middle = mlp(512, 512)
        shapes = [(768, 256), (384, 128), (160, 32), (64, 32)]
        self.decoder = nn.ModuleList(mlp(*shape, transposed=True) for shape in shapes)
        self.head = nn.Sequential(
            mlp(32, 64), mlp(64, 32), nn.Dropout(0.5), nn.Conv2d(32, CLASSES, 1)
        )

    def forward(self, points: Tensor, *indices: Tensor) -> Tensor:
        """`indices` are the neighbour, pooling and upsampling indices of each level in turn."""
        xyz = points.transpose(1, 2).unsqueeze(3)
        features = self.stem_norm(self.stem(points).transpose(1, 2).unsqueeze(3))
        skips: list[Tensor] = []
        for block, neighbours, pooling in zip(
            self.encoder, indices[::3], indices[1::3], strict=True
        ):
            features = self.run_block(block, features, xyz[:, :, : features.size(2)], neighbours)
            if not skips:
                skips.append(features)
            features = gather_points(features, pooling).max(dim=3, keepdim=True).values
            skips.append(features)
        features = self.middle(skips.pop())
        for layer, nearest in zip(self.decoder, reversed(indices[2::3]), strict=True):
            features = layer(torch.cat([skips.pop(), gather_points(features, nearest)], dim=1))
        logits: Tensor = self.head(features).squeeze(3)
        return logits


class RandLa(Workload):
    def default_batch_size(self) -> int:
        return 5 if self.size == "full" else 2

    def build(self) -> nn.Module:
        return RandLaNet()

    def draw(self, random: torch.Generator) -> Batch:
        count = {"tiny": 512, "small": 4096, "full": 45_056}[self.size]

        def choose(among: int, *shape: int) -> Tensor:
            return torch.randint(among, (self.batch_size, *shape), generator=random)

        batch = [choose(CLASSES, count), torch.rand(self.batch_size, count, 3, generator=random)]
        for _ in range(LEVELS):
            batch.append(choose(count, count, NEIGHBOURS))
            batch.append(choose(count, count // 4, NEIGHBOURS))
            batch.append(choose(count // 4, count, 1))
            count //= 4
        return tuple(batch)

    def loss(self, batch: Batch) -> Tensor:
        labels, *inputs = batch
        # As rows, for which the loss has a deterministic CUDA kernel.
        logits = self.model(*inputs).transpose(1, 2).reshape(-1, CLASSES)
        return functional.cross_entropy(logits, labels.flatten())
