"""BigGAN, with self-attention at half the image size.

Spectral norm advances its buffers in place on every forward.
"""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import spectral_norm

from workloads.base import Batch, Blocks, LossOf, Workload

CHUNK = 20
CHUNKS = 6
EMBEDDING = 128


def convolution(inputs: int, outputs: int, kernel: int, *, bias: bool = True) -> nn.Module:
    return spectral_norm(nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=bias))


class SelfAttention(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.query = convolution(channels, channels // 8, 1, bias=False)
        self.key = convolution(channels, channels // 8, 1, bias=False)
        self.value = convolution(channels, channels // 2, 1, bias=False)
        self.output = convolution(channels // 2, channels, 1, bias=False)
        self.gain = nn.Parameter(torch.zeros(()))

    def forward(self, image: Tensor) -> Tensor:
        key = functional.max_pool2d(self.key(image), 2).flatten(2)
        value = functional.max_pool2d(self.value(image), 2).flatten(2)
        weights = (self.query(image).flatten(2).transpose(1, 2) @ key).softmax(dim=2)
        mixed = (value @ weights.transpose(1, 2)).unflatten(2, image.shape[2:])
        change: Tensor = self.output(mixed)
        return image + self.gain * change


class ConditionalNorm(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(channels, affine=False)
        self.gain = spectral_norm(nn.Linear(EMBEDDING + CHUNK, channels, bias=False))
        self.bias = spectral_norm(nn.Linear(EMBEDDING + CHUNK, channels, bias=False))

    def forward(self, image: Tensor, condition: Tensor) -> Tensor:
        gain, bias = (layer(condition)[:, :, None, None] for layer in (self.gain, self.bias))
        return functional.relu(self.norm(image) * (1 + gain) + bias, inplace=True)


class UpBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first_norm, self.second_norm = ConditionalNorm(inputs), ConditionalNorm(outputs)
        self.first, self.second = convolution(inputs, outputs, 3), convolution(outputs, outputs, 3)
        self.shortcut = convolution(inputs, outputs, 1)
        self.upsample = nn.Upsample(scale_factor=2)

    def forward(self, image: Tensor, condition: Tensor) -> Tensor:
        change = self.first(self.upsample(self.first_norm(image, condition)))
        change = self.second(self.second_norm(change, condition))
        result: Tensor = change + self.shortcut(self.upsample(image))
        return result


class DownBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first, self.second = convolution(inputs, outputs, 3), convolution(outputs, outputs, 3)
        self.shortcut = convolution(inputs, outputs, 1) if inputs != outputs else None

    def forward(self, image: Tensor) -> Tensor:
        change: Tensor = self.second(self.first(image.relu()).relu())
        if self.shortcut is None:
            return image + change
        return functional.avg_pool2d(change + self.shortcut(image), 2)


class Generator(Blocks):
    def __init__(self, unit: int, classes: int, pixels: int) -> None:
        super().__init__()
        self.classes = nn.Embedding(classes, EMBEDDING)
        self.seed_shape = (16 * unit, pixels // 32, pixels // 32)
        self.seed = spectral_norm(nn.Linear(CHUNK, math.prod(self.seed_shape)))
        widths = [unit * factor for factor in (16, 16, 8, 4, 2, 1)]
        self.blocks = nn.ModuleList(UpBlock(*pair) for pair in pairwise(widths))
        self.attention = SelfAttention(2 * unit)
        self.to_rgb = nn.Sequential(
            nn.BatchNorm2d(unit), nn.ReLU(inplace=True), convolution(unit, 3, 3), nn.Tanh()
        )

    def forward(self, noise: Tensor, labels: Tensor) -> Tensor:
        first, *chunks = noise.split(CHUNK, dim=1)
        embedded = self.classes(labels)
        image: Tensor = self.seed(first).unflatten(1, self.seed_shape)
        for block, chunk in zip(self.blocks, chunks, strict=True):
            image = self.run_block(block, image, torch.cat([embedded, chunk], dim=1))
            if block is self.blocks[-2]:
                image = self.run_block(self.attention, image)
        rgb: Tensor = self.to_rgb(image)
        return rgb


class Discriminator(Blocks):
    def __init__(self, unit: int, classes: int) -> None:
        super().__init__()
        widths = [3, *(unit * factor for factor in (1, 2, 4, 8, 16, 16))]
        self.blocks = nn.ModuleList(DownBlock(*pair) for pair in pairwise(widths))
        self.attention = SelfAttention(unit)
        self.output = spectral_norm(nn.Linear(16 * unit, 1))
        self.classes = spectral_norm(nn.Embedding(classes, 16 * unit))

    def forward(self, image: Tensor, labels: Tensor) -> Tensor:
        for block in self.blocks:
            image = self.run_block(block, image)
            if block is self.blocks[0]:
                image = self.run_block(self.attention, image)
        features = image.relu().sum(dim=(2, 3))
        score: Tensor = self.output(features).squeeze(1) + (self.classes(labels) * features).sum(1)
        return score


class BigGan(Workload):
    """A step trains D on fake and real images together, then G through the frozen D."""

    is_one_call = False

    @property
    def class_count(self) -> int:
        return 1000 if self.size == "full" else 10

    @property
    def pixels(self) -> int:
        return 128 if self.size == "full" else 32

    def default_batch_size(self) -> int:
        return 32

    def build(self) -> nn.Module:
        unit = 96 if self.size == "full" else 8
        self.generator = Generator(unit, self.class_count, self.pixels)
        self.discriminator = Discriminator(unit, self.class_count)
        return nn.ModuleList([self.discriminator, self.generator])

    def make_optimizers(self) -> list[torch.optim.Optimizer]:
        return [
            torch.optim.Adam(self.discriminator.parameters(), lr=4e-4, betas=(0.0, 0.999)),
            torch.optim.Adam(self.generator.parameters(), lr=1e-4, betas=(0.0, 0.999)),
        ]

    def draw(self, random: torch.Generator) -> Batch:
        return (
            torch.rand(self.batch_size, 3, self.pixels, self.pixels, generator=random) * 2 - 1,
            torch.randint(self.class_count, (self.batch_size,), generator=random),
        )

    def _fake(self, labels: Tensor) -> Tensor:
        noise = torch.randn(len(labels), CHUNKS * CHUNK, device=labels.device)
        image: Tensor = self.generator(noise, labels)
        return image

    def loss(self, batch: Batch) -> Tensor:
        """D's hinge loss."""
        real, labels = batch
        with torch.no_grad():
            fake = self._fake(labels)
        on_fake, on_real = self.discriminator(torch.cat([fake, real]), labels.repeat(2)).chunk(2)
        return functional.relu(1 + on_fake).mean() + functional.relu(1 - on_real).mean()

    def generator_loss(self, labels: Tensor) -> Tensor:
        score: Tensor = self.discriminator(self._fake(labels), labels)
        return -score.mean()

    def generator_step(self, labels: Tensor) -> Tensor:
        self.optimizers[1].zero_grad()
        self.discriminator.requires_grad_(False)
        try:
            loss = self.generator_loss(labels)
            loss.backward()
        finally:
            self.discriminator.requires_grad_(True)
        self.optimizers[1].step()
        return loss.detach()

    def train_step(self, batch: Batch) -> Tensor:
        return torch.stack([super().train_step(batch), self.generator_step(batch[1])])


class BigGanGeneratorStep(BigGan):
    """Only the second half of the step, which holds both networks' activations."""

    def draw(self, random: torch.Generator) -> Batch:
        return super().draw(random)[1:]

    def train_step(self, batch: Batch) -> Tensor:
        return self.generator_step(batch[0])

    def as_module(self) -> nn.Module:
        """It freezes D."""
        self.discriminator.requires_grad_(False)
        return LossOf(self.model, lambda batch: self.generator_loss(batch[0]))
