"""The models that the combinations draw from, each in a few variants, with their samples.

They are small, but wide enough for each of Lockstep's kernels. They have no dropout, whose masks differ between ranks.
"""

import functools
from dataclasses import dataclass

import torch
from torch import nn

import real_models

SAMPLES = 45
LENGTH = 24
TOKENS = 300  # Lockstep's cross entropy takes over from 128 classes on.
CLASSES = 5
LAYERS = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 256}
BERT = LAYERS | {"vocab_size": TOKENS, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


@dataclass
class Case:
    model: nn.Module
    fields: dict
    rate: float = 0.05
    lengths: torch.Tensor | None = None  # With these, Lockstep packs the rows, which eager PyTorch gets padded.

    @property
    def has_batch_norm(self):
        return any(isinstance(module, nn.BatchNorm2d) for module in self.model.modules())


def hugging_face(kind, **sizes):
    import transformers

    architecture = getattr(transformers, kind)
    return architecture(architecture.config_class(use_cache=False, **sizes)).train()


def texts(name="llama", tokens=TOKENS):
    return real_models.random_samples(name, SAMPLES, LENGTH, tokens, CLASSES)


def some_of(labels):
    """So few that a share often has none."""
    return labels.masked_fill(torch.rand(labels.shape) > 0.06, -100)


def cnn(norm):
    def block(before, after, kernel, stride=1):
        normalised = nn.BatchNorm2d(after) if norm == "batch" else nn.GroupNorm(4, after)
        return nn.Sequential(nn.Conv2d(before, after, kernel, stride, kernel // 2), normalised, nn.GELU())

    # The second is the strided pointwise convolution that oneDNN gets wrong, and the later ones suit Winograd's tiles.
    blocks = [block(3, 8, 3), block(8, 32, 1, 2), block(32, 32, 3), block(32, 48, 3)]
    head = [nn.MaxPool2d(2), nn.Flatten(), nn.Linear(48 * 6 * 6, 160), nn.Tanh(), nn.Linear(160, CLASSES)]
    fields = real_models.random_samples("resnet18", SAMPLES, 24, TOKENS, CLASSES)
    return Case(nn.Sequential(*blocks, *head), fields, rate=0.005)


def bert(task):
    if task == "tags":
        fields = texts()
        fields["labels"] = torch.where(fields["labels"] < 0, -100, fields["labels"] % CLASSES)
        return Case(hugging_face("BertForTokenClassification", **BERT, num_labels=CLASSES), fields)
    # An embedding of 32 MiB has a kernel of its own, and fills buckets of the default size.
    tokens = 1 << 17 if task == "vast" else TOKENS
    model = hugging_face("BertForSequenceClassification", **BERT | {"vocab_size": tokens}, num_labels=CLASSES)
    return Case(model, texts("distilbert", tokens))


def llama(head):
    sizes = LAYERS | {"vocab_size": TOKENS, "num_key_value_heads": 2, "tie_word_embeddings": head == "tied"}
    return Case(hugging_face("LlamaForCausalLM", **sizes), texts())


def lora(layers):
    import peft

    case = llama("tied")
    targets = "all-linear" if layers == "all" else ["q_proj", "v_proj"]
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=targets, task_type="CAUSAL_LM")
    return Case(peft.get_peft_model(case.model, config), case.fields, rate=0.2)


def packed(trained):
    """As a job of task=language-model has it: the frozen matrices of a LoRA are in 16 bits."""
    case = lora("all") if trained == "lora" else llama("tied")
    for weight in case.model.parameters():
        if weight.dim() > 1 and not weight.requires_grad:
            weight.data = weight.data.bfloat16()
    lengths = torch.randint(3, LENGTH + 1, (SAMPLES,))
    places, ids = torch.arange(LENGTH), case.fields["input_ids"]
    is_real, is_prompt = places < lengths[:, None], places < (lengths * torch.rand(SAMPLES)).long()[:, None] - 1
    labels = ids.masked_fill(is_prompt | ~is_real, -100)
    return Case(case.model, {"input_ids": ids, "attention_mask": is_real.long(), "labels": labels}, case.rate, lengths)


class Recurrent(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.embedding = nn.Embedding(TOKENS, 48)
        self.layers = nn.ModuleList(
            [layer(48, 64, batch_first=True), layer(64, 32, batch_first=True, bidirectional=True)]
        )
        self.head = nn.Linear(64, CLASSES)

    def forward(self, input):
        states = self.embedding(input)
        for layer in self.layers:
            states = layer(states)[0]
        return self.head(states.mean(1))


def recurrent(layer):
    fields = texts("distilbert")
    return Case(Recurrent(getattr(nn, layer)), {"input": fields["input_ids"], "labels": fields["labels"]}, rate=0.2)


class Imputer(nn.Module):
    """Its loss is a mean over the values that are known, and one over the rows."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.SiLU()) for _ in range(4)))
        self.values, self.classes = nn.Linear(256, 256), nn.Linear(256, CLASSES)

    def forward(self, values, known, labels):
        hidden = self.body(values)
        error = ((self.values(hidden) - values).square() * known).sum() / known.sum()
        return {"loss": error + 0.5 * nn.functional.cross_entropy(self.classes(hidden), labels)}


def two_terms(kind):
    if kind == "imputer":
        known = (torch.rand(SAMPLES, 256) < 0.05 + torch.rand(SAMPLES, 1)).float()
        fields = {"values": torch.randn(SAMPLES, 256), "known": known, "labels": torch.randint(CLASSES, (SAMPLES,))}
        return Case(Imputer(), fields)
    fields = texts() | {"next_sentence_label": torch.randint(2, (SAMPLES,))}
    fields["labels"] = some_of(fields["labels"])
    fields["labels"][::2, 0] = fields["input_ids"][::2, 0]  # A whole batch has some.
    return Case(hugging_face("BertForPreTraining", **BERT), fields)


VARIANTS = {
    cnn: ["batch", "group"],
    bert: ["classes", "tags", "vast"],
    llama: ["tied", "untied"],
    lora: ["attention", "all"],
    recurrent: ["LSTM", "GRU"],
    two_terms: ["pretraining", "imputer"],
    packed: ["lora", "whole"],
}


@functools.cache
def case_of(architecture, variant):
    torch.manual_seed(0)
    return architecture(variant)
