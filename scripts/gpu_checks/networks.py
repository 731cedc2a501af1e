"""ResNet, BERT and Llama in plain PyTorch. They take the paths that timm's and Hugging Face's do."""

import torch
from torch import nn
from torch.nn import functional


def _normed_convolution(inputs: int, outputs: int, size: int, stride: int = 1, gain: float = 1) -> nn.Sequential:
    norm = nn.BatchNorm2d(outputs)
    nn.init.constant_(norm.weight, gain)
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), norm)


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.narrow = _normed_convolution(inputs, width, 1)
        self.middle = _normed_convolution(width, width, 3, stride)
        # With a gain of 1, a deep one's first gradients are mostly rounding.
        self.widen = _normed_convolution(width, 4 * width, 1, gain=0.1)
        self.shortcut = nn.Identity() if inputs == 4 * width else _normed_convolution(inputs, 4 * width, 1, stride)

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        change: torch.Tensor = self.widen(self.middle(self.narrow(states).relu_()).relu_())
        change += self.shortcut(states)
        return change.relu_()


class ResNet(nn.Module):
    def __init__(self, depths: tuple[int, ...], width: int, classes: int) -> None:
        super().__init__()
        self.stem = _normed_convolution(3, width, 7, 2)
        self.blocks = nn.Sequential()
        channels = width
        for stage, depth in enumerate(depths):
            for place in range(depth):
                self.blocks.append(Bottleneck(channels, width << stage, 2 if stage > 0 and place == 0 else 1))
                channels = 4 * width << stage
        self.head = nn.Linear(channels, classes)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        states = self.blocks(functional.max_pool2d(self.stem(images).relu(), 3, 2, 1))
        logits: torch.Tensor = self.head(functional.adaptive_avg_pool2d(states, 1).flatten(1))
        return logits


def _in_heads(states: torch.Tensor, head_width: int) -> torch.Tensor:
    return states.view(*states.shape[:2], -1, head_width).transpose(1, 2)


class BertLayer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.head_width = width // heads
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.dropout = nn.Dropout(0.1)

    def forward(self, states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        query, key, value = (_in_heads(each(states), self.head_width) for each in (self.query, self.key, self.value))
        heard = functional.scaled_dot_product_attention(query, key, value, mask, self.dropout.p if self.training else 0)
        states = self.first_norm(states + self.dropout(self.mix(heard.transpose(1, 2).flatten(2))))
        states = self.second_norm(states + self.dropout(self.down(functional.gelu(self.up(states)))))
        return states


class Bert(nn.Module):
    """A classifier of padded texts, with dropout."""

    def __init__(self, layers: int, width: int, heads: int, vocabulary: int, classes: int) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(512, width)
        self.norm, self.dropout = nn.LayerNorm(width), nn.Dropout(0.1)
        self.layers = nn.ModuleList(BertLayer(width, heads) for _ in range(layers))
        self.pooler, self.head = nn.Linear(width, width), nn.Linear(width, classes)
        for table in (self.words, self.positions):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        length = input_ids.shape[1]
        positions = self.positions(torch.arange(length, device=input_ids.device))
        states = self.dropout(self.norm(self.words(input_ids) + positions))
        mask = attention_mask.bool()[:, None, None, :].expand(-1, 1, length, -1)
        for layer in self.layers:
            states = layer(states, mask)
        return functional.cross_entropy(self.head(self.dropout(self.pooler(states[:, 0]).tanh())), labels)


class RmsNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        wide = states.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(states.dtype)


def _rotated(states: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = states.chunk(2, -1)
    return states * cos + torch.cat((-second, first), -1) * sin


class LlamaLayer(nn.Module):
    """Two heads of queries share one of keys and values."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.head_width = width // heads
        self.query, self.mix = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.key, self.value = (nn.Linear(width, width // 2, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, 3 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(3 * width, width, bias=False)
        self.first_norm, self.second_norm = RmsNorm(width), RmsNorm(width)

    def forward(
        self, states: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, mask: torch.Tensor | None
    ) -> torch.Tensor:
        normed = self.first_norm(states)
        query, key, value = (_in_heads(each(normed), self.head_width) for each in (self.query, self.key, self.value))
        key, value = (each.repeat_interleave(2, 1) for each in (_rotated(key, cos, sin), value))
        query = _rotated(query, cos, sin)
        heard = functional.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None)
        states = states + self.mix(heard.transpose(1, 2).flatten(2))
        normed = self.second_norm(states)
        states = states + self.down(functional.silu(self.gate(normed)) * self.up(normed))
        return states


class _Decoder(nn.Module):
    """Its head is tied, and its angles are in float32 under autocast."""

    frequencies: torch.Tensor

    def __init__(self, layers: int, width: int, heads: int, vocabulary: int) -> None:
        super().__init__()
        self.words = nn.Embedding(vocabulary, width)
        self.layers = nn.ModuleList(LlamaLayer(width, heads) for _ in range(layers))
        self.norm = RmsNorm(width)
        nn.init.normal_(self.words.weight, std=0.02)
        self.register_buffer("frequencies", 1e4 ** -torch.arange(0, 1, 2 * heads / width), persistent=False)

    def logits(self, input_ids: torch.Tensor, positions: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        with torch.autocast(input_ids.device.type, enabled=False):
            angles = positions[..., None].float() @ self.frequencies[None, :]
            angles = torch.cat((angles, angles), -1)
            cos, sin = angles.cos(), angles.sin()
        states = functional.embedding(input_ids, self.words.weight.float())
        for layer in self.layers:
            states = layer(states, cos, sin, mask)
        return functional.linear(self.norm(states), self.words.weight.float()).float()


class Llama(_Decoder):
    """Only its exported graph has a dense mask."""

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        positions = torch.arange(input_ids.shape[1], device=input_ids.device)
        mask = (positions[None, :] <= positions[:, None])[None, None] if torch.compiler.is_exporting() else None
        return functional.cross_entropy(self.logits(input_ids, positions, mask).flatten(0, 1), labels.flatten())


class AdaptedLinear(nn.Module):
    """A LoRA beside a frozen weight, which is widened for each use."""

    def __init__(self, layer: nn.Linear, rank: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(layer.weight.detach().bfloat16(), requires_grad=False)
        self.down = nn.Linear(layer.in_features, rank, bias=False)
        self.up = nn.Linear(rank, layer.out_features, bias=False)

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = functional.linear(states, self.weight.float()) + self.up(self.down(states)) * 2.0
        return result


class AdaptedLlama(_Decoder):
    """Only its LoRAs train. It shifts its labels, and keeps packed samples apart by their positions."""

    def __init__(self, layers: int, width: int, heads: int, vocabulary: int) -> None:
        super().__init__(layers, width, heads, vocabulary)
        self.requires_grad_(False)
        self.words.bfloat16()
        for layer in self.layers:
            for name, linear in list(layer.named_children()):
                if isinstance(linear, nn.Linear):
                    layer.add_module(name, AdaptedLinear(linear, rank=8))

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor, position_ids: torch.Tensor) -> torch.Tensor:
        positions, samples = position_ids[:, None], position_ids.eq(0).cumsum(1)[:, None]
        mask = (samples[:, :, None] == samples[..., None]) & (positions[:, :, None] <= positions[..., None])
        next_labels = functional.pad(labels, (0, 1), value=-100)[:, 1:]
        return functional.cross_entropy(self.logits(input_ids, positions, mask).flatten(0, 1), next_labels.flatten())
