"""The benchmarks' models and data in Python. The tests use them as an independent reference too."""

import gzip
from pathlib import Path

import torch
from torch import nn


def image_model(name: str) -> nn.Sequential:
    if name == "mlp":
        return nn.Sequential(
            nn.Flatten(), nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)
        )
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(3136, 128), nn.ReLU(), nn.Linear(128, 10)),
    )


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention_in, self.attention_out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp_in, self.mlp_out = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        parts = self.attention_in(self.attention_norm(states)).unflatten(2, (3, self.heads, -1)).unbind(2)
        query, key, value = (part.transpose(1, 2) for part in parts)
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        states = states + self.attention_out(mixed.transpose(1, 2).flatten(2))
        hidden = nn.functional.gelu(self.mlp_in(self.mlp_norm(states)), approximate="tanh")
        result: torch.Tensor = states + self.mlp_out(hidden)
        return result


class Gpt(nn.Module):
    """The example's default model. It gives a row of logits for each token."""

    def __init__(
        self, layers: int = 4, heads: int = 4, width: int = 128, context: int = 64, vocabulary: int = 256
    ) -> None:
        super().__init__()
        # The weights are drawn as the example draws them, so that one seed gives both the same.
        with torch.random.fork_rng([]):
            blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.tokens = nn.Parameter(torch.empty(vocabulary, width).normal_(0, 0.02))
        self.positions = nn.Parameter(torch.empty(context, width).normal_(0, 0.02))
        self.blocks = blocks
        self.norm = nn.LayerNorm(width)
        for name, layer in blocks.named_modules():
            if isinstance(layer, nn.Linear):
                deviation = 0.02 / (2 * layers) ** 0.5 if name.endswith("_out") else 0.02
                layer.weight.detach().copy_(torch.empty(layer.in_features, layer.out_features).normal_(0, deviation).T)
                nn.init.zeros_(layer.bias)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        states = self.norm(
            self.blocks(nn.functional.embedding(tokens, self.tokens) + self.positions[: tokens.shape[1]])
        )
        return nn.functional.linear(states.flatten(0, 1), self.tokens)


def text_windows(path: Path, part: str, context: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The inputs and targets of "train", or else of the validation part, divided as the example divides them."""
    windows = torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8).long().unfold(0, context + 1, context)
    boundary = len(windows) - min(max(len(windows) // 10, 1), 2000)
    chosen = windows[:boundary] if part == "train" else windows[boundary:]
    return chosen[:, :-1].contiguous(), chosen[:, 1:].contiguous()


def read_bytes(folder: Path, name: str, header_bytes: int) -> torch.Tensor:
    plain = folder / name
    contents = plain.read_bytes() if plain.exists() else gzip.decompress((folder / f"{name}.gz").read_bytes())
    return torch.frombuffer(bytearray(contents), dtype=torch.uint8, offset=header_bytes)


def fashion_mnist(folder: Path, part: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The normalised images and the labels of "train" or "t10k"."""
    images = read_bytes(folder, f"{part}-images-idx3-ubyte", 16).view(-1, 1, 28, 28)
    labels = read_bytes(folder, f"{part}-labels-idx1-ubyte", 8)
    return images.float().div_(255).sub_(0.2860).div_(0.3530), labels.long()
