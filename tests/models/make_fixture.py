"""Writes tests/fixtures/exported/VERSION.pt2 with the PyTorch that runs it, and what three steps make of that model."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

FOLDER = Path(__file__).parents[1] / "fixtures/exported"


class Captioner(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.norm = nn.Conv2d(2, 2, 3, bias=False), nn.BatchNorm2d(2)
        self.words, self.head = nn.Embedding(7, 8), nn.Linear(8, 7, bias=False)
        self.head.weight = self.words.weight

    def forward(self, images, tokens, labels):
        seen = self.norm(self.convolution(images)).relu_().view(images.shape[0], 1, -1)
        with torch.no_grad():
            places = torch.arange(tokens.shape[1], device=tokens.device).float().sin()
        logits = self.head((self.words(tokens) + seen + places[:, None]).tanh())
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()), "logits": logits}


def waves(shape, phase):
    """Values that no release's generator can change."""
    return (torch.arange(torch.Size(shape).numel(), dtype=torch.float64) ** 2 + phase).sin().float().view(shape)


def main():
    model = Captioner()
    for phase, parameter in enumerate(model.parameters()):
        parameter.detach().copy_(waves(parameter.shape, phase) / 2)
    data = {"images": waves((12, 2, 4, 4), 5), "tokens": (waves((12, 3), 6).abs() * 6.9).long()}
    data["labels"] = data["tokens"].roll(1).masked_fill(waves((12, 3), 7) > 0.6, -100)

    program = torch.export.export(
        model, (), data, dynamic_shapes={name: {0: torch.export.Dim.DYNAMIC} for name in data}
    )
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)  # It has this machine's paths.
    torch.export.save(program, FOLDER / f"{'.'.join(torch.__version__.split('.')[:2])}.pt2")

    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
    for first in (0, 5, 10):
        optimizer.zero_grad()
        model(**{name: each[first : first + 5] for name, each in data.items()})["loss"].backward()
        optimizer.step()
    save_file(data, FOLDER / "data.safetensors")
    save_file({name: each.clone() for name, each in model.state_dict().items()}, FOLDER / "trained.safetensors")
    save_file({name: each.detach() for name, each in model.eval()(**data).items()}, FOLDER / "evaluated.safetensors")


if __name__ == "__main__":
    main()
