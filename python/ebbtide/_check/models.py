"""Small models with the layers of common large ones. Each makes its own input and loss."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class Model(nn.Module):
    """`scale` multiplies its width, and the length or the sides of its input."""

    def __init__(self, scale: int) -> None:
        super().__init__()
        self.scale = scale

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device


class Transformer(Model):
    VOCABULARY = 128

    def __init__(self, scale: int) -> None:
        super().__init__(scale)
        width = 32 * scale
        self.embedding = nn.Embedding(self.VOCABULARY, width)
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(
                    width, 4, 4 * width, activation="gelu", batch_first=True, norm_first=True
                )
                for _ in range(6)
            )
        )
        self.head = nn.Linear(width, self.VOCABULARY)

    def forward(self) -> Tensor:
        tokens = torch.randint(self.VOCABULARY, (16, 32 * self.scale), device=self.device)
        # Most cards train this way, and only then use flash attention.
        with torch.autocast("cuda", torch.float16, enabled=tokens.is_cuda):
            logits = self.head(self.layers(self.embedding(tokens)))
            return functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())


class ResidualNet(Model):
    def __init__(self, scale: int) -> None:
        super().__init__(scale)
        self.channels = channels = 8 * scale
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.BatchNorm2d(channels),
                nn.ReLU(inplace=True),
                nn.Conv2d(channels, channels, 3, padding=1),
                nn.GroupNorm(4, channels),
                nn.SiLU(),
                nn.Conv2d(channels, channels, 1),
            )
            for _ in range(8)
        )

    def forward(self) -> Tensor:
        x = torch.randn(8, self.channels, 32, 16 * self.scale, device=self.device)
        for block in self.blocks:
            x = x + block(x)
        return x.square().mean()


class RecurrentNet(Model):
    """A cuDNN RNN has a dropout state of its own, which replays between its calls must not move."""

    def __init__(self, scale: int) -> None:
        super().__init__(scale)
        self.width = width = 32 * scale
        self.rnn = nn.RNN(width, width, 2, dropout=0.2)
        self.layers = nn.Sequential(
            *(
                nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Dropout(0.1), nn.Tanh())
                for _ in range(16)
            )
        )

    def forward(self) -> Tensor:
        x = torch.randn(16, 64 * self.scale, self.width, device=self.device)
        loss: Tensor = self.layers(x + self.rnn(x[:, :8])[0].mean(1, keepdim=True)).square().mean()
        return loss


MODELS: dict[str, type[Model]] = {
    "transformer": Transformer,
    "residual net": ResidualNet,
    "recurrent net": RecurrentNet,
}
