"""Public architectures with random weights: at full size for the benchmarks, and as small copies for the tests."""

from collections import OrderedDict
from typing import Any

import torch
from torch import nn

Fields = dict[str, torch.Tensor]

NAMES = ("resnet18", "vit", "distilbert", "distilgpt2", "llama")


class BasicBlock(nn.Module):
    def __init__(self, before: int, after: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after)
        self.conv2, self.bn2 = nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after)
        self.downsample = None
        if stride > 1:
            self.downsample = nn.Sequential(nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = self.bn2(self.conv2(self.bn1(self.conv1(images)).relu_()))
        result += images if self.downsample is None else self.downsample(images)
        return result.relu_()


def resnet18(width: int = 64, classes: int = 1000) -> nn.Module:
    """With the names and the operators of timm's, which cannot be installed beside this PyTorch."""
    parts: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=nn.Conv2d(3, width, 7, 2, 3, bias=False),
        bn1=nn.BatchNorm2d(width),
        act1=nn.ReLU(inplace=True),
        maxpool=nn.MaxPool2d(3, 2, 1),
    )
    for stage in range(4):
        before, after = width << max(stage - 1, 0), width << stage
        parts[f"layer{stage + 1}"] = nn.Sequential(
            BasicBlock(before, after, 2 if stage else 1), BasicBlock(after, after, 1)
        )
    parts.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(8 * width, classes))
    return nn.Sequential(parts)


def full_size(name: str) -> nn.Module:
    """ViT is ViT-Small, and Llama has the shape of SmolLM2-135M with a third of its layers."""
    sizes: dict[str, dict[str, Any]] = {
        "vit": {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536, "image_size": 128},
        "distilgpt2": {"n_layer": 6},
        "llama": {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 10, "vocab_size": 49152}
        | {"num_attention_heads": 9, "num_key_value_heads": 3},
    }
    return build(name, sizes.get(name, {}))


def small(name: str, dropout: float = 0.0) -> nn.Module:
    """Two layers, for 50 tokens or 64 x 64 pixels, and 5 classes."""
    text = {"vocab_size": 50, "bos_token_id": 1, "eos_token_id": 2}
    layers = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes: dict[str, dict[str, Any]] = {
        "resnet18": {"width": 4, "classes": 5},
        "vit": layers | {"intermediate_size": 48, "image_size": 64, "num_labels": 5, "hidden_dropout_prob": dropout},
        "distilbert": text
        | {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48, "num_labels": 5}
        | dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout"), dropout),
        "distilgpt2": text | layers | dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout),
        "llama": text | layers | {"intermediate_size": 48, "num_key_value_heads": 2, "attention_dropout": dropout},
    }
    return build(name, sizes[name])


def build(name: str, sizes: dict[str, Any]) -> nn.Module:
    torch.manual_seed(0)
    if name == "resnet18":
        return resnet18(**sizes)
    import transformers

    kind = {
        "vit": "ViTForImageClassification",
        "distilbert": "DistilBertForSequenceClassification",
        "distilgpt2": "GPT2LMHeadModel",
        "llama": "LlamaForCausalLM",
    }[name]
    architecture = getattr(transformers, kind)
    model: nn.Module = architecture(architecture.config_class(use_cache=False, tie_word_embeddings=True, **sizes))
    return model.train()


def random_samples(name: str, rows: int, size: int, tokens: int, classes: int, padded: bool = True) -> Fields:
    """Images of `size` x `size`, or texts of `size` tokens, with their labels."""
    generator = torch.Generator().manual_seed(1)
    labels = torch.randint(classes, (rows,), generator=generator)
    if name in ("resnet18", "vit"):
        images = torch.randn(rows, 3, size, size, generator=generator)
        return {"input" if name == "resnet18" else "pixel_values": images, "labels": labels}
    ids = torch.randint(tokens, (rows, size), generator=generator)
    if not padded:
        return {"input_ids": ids, "labels": labels if name == "distilbert" else ids.clone()}
    mask = torch.arange(size) < torch.randint(size // 2, size + 1, (rows, 1), generator=generator)
    labels = labels if name == "distilbert" else ids.masked_fill(~mask, -100)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def inputs_of(batch: Fields) -> Fields:
    """What the model is called with. Hugging Face's take the labels, and return their own loss."""
    return {"input": batch["input"]} if "input" in batch else batch


def loss_of(model: nn.Module, batch: Fields) -> torch.Tensor:
    output = model(**inputs_of(batch))
    loss: torch.Tensor = nn.functional.cross_entropy(output, batch["labels"]) if "input" in batch else output["loss"]
    return loss
