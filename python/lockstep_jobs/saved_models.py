"""What a job's `model` or a run's result names: a whole language model, or an adapter and the model that it is for."""

import warnings
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from . import factories
from .errors import JobError
from .hub import loading
from .published_models import PublishedModel, find_file, without_balance_loss

_ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

# Beside an adapter, the digest of the folder that it was trained on.
_BASE_DIGEST = "base_model.digest"

# An adapter's folder also has a tokenizer and settings for generation, which suit a merged model too.
ADAPTER_FILES = (_ADAPTER_CONFIG, ADAPTER_WEIGHTS, _BASE_DIGEST, "README.md")

# A larger model generates in the type in which it was published, so that it fits where it was trained.
_LARGEST_IN_FLOAT32 = 1e9

warnings.filterwarnings("ignore", module=r"peft\.")


class SavedModel:
    """Only its small files are read at first."""

    def __init__(self, source: str) -> None:
        self.source = source
        with loading(source):
            is_whole = Path(source).is_file() or Path(source, "config.json").is_file()
            adapter_file = None if is_whole else find_file(source, _ADAPTER_CONFIG)
            self.adapter: Any = peft.PeftConfig.from_pretrained(adapter_file.parent) if adapter_file else None
        self.base = self._base_of(adapter_file) if adapter_file else PublishedModel(source)
        self.config = self.base.config

    def load_whole(self) -> Any:
        """In float32, with any adapter merged into it."""
        model = self.base.load(keeps_16_bits=False)
        return merge(self.with_adapter(model)) if self.adapter else model

    def load_to_generate(self) -> Any:
        sizes = self.base.sizes_by_type()
        model = self.base.load_as(torch.float32 if sizes.total() <= _LARGEST_IN_FLOAT32 else sizes.most_common(1)[0][0])
        return self.with_adapter(model).get_base_model() if self.adapter else model

    def with_adapter(self, model: Any, is_trainable: bool = False) -> Any:
        with loading(self.source, "adapter"), warnings.catch_warnings():
            warnings.filterwarnings("error", ".*missing adapter keys")  # It would keep their first values.
            return peft.PeftModel.from_pretrained(
                model, self.source, config=self.adapter, is_trainable=is_trainable, torch_device="cpu"
            )

    def save_adapter(self, model: Any, folder: Path) -> None:
        """It names the very files of `base`."""
        config = model.active_peft_config
        config.base_model_name_or_path, config.revision = self.base.name, self.base.revision
        model.save_pretrained(folder, save_embedding_layers=False)
        if not self.base.revision:
            (folder / _BASE_DIGEST).write_text(self.base.digest() + "\n")

    def _base_of(self, file: Path) -> PublishedModel:
        # Other ways to start a LoRA, such as PiSSA, rewrite the model's own weights as it is loaded.
        is_lora = self.adapter.peft_type == peft.PeftType.LORA
        if not is_lora or self.adapter.init_lora_weights not in (True, False, "gaussian"):
            raise JobError(f"the adapter {self.source!r} is no plain LoRA. Merge it with peft, and name that model")
        name, digest = self.adapter.base_model_name_or_path or "", file.with_name(_BASE_DIGEST)
        advice = f"If it has moved, set base_model_name_or_path in '{file}'"
        if not name or (Path(name).is_absolute() and not Path(name).exists()):
            raise JobError(f"the adapter {self.source!r} is for the model {name!r}, which is gone. {advice}")
        base = PublishedModel(name, self.adapter.revision)
        if digest.is_file() and digest.read_text().strip() != base.digest():
            raise JobError(
                f"the model {name!r} has changed since the adapter {self.source!r} was trained on it. Put its files "
                f"back as they were. {advice}"
            )
        return base


class BuiltModel:
    """A model that a job names as `file.py:function`."""

    def __init__(self, source: str, tokenizer: Any) -> None:
        self._model = factories.build(source, vocab_size=len(tokenizer), pad_token_id=tokenizer.pad_token_id)
        if not isinstance(self._model, transformers.GenerationMixin):
            raise JobError(
                f"'{source}' must return a causal language model of transformers, such as a LlamaForCausalLM, but it "
                f"returned a {type(self._model).__name__}"
            )
        self.config = self._model.config

    def load_whole(self) -> Any:
        return without_balance_loss(self._model.float())


def merge(adapted: Any) -> Any:
    """The whole model, all of which can be trained."""
    model = adapted.get_base_model()
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    if any(isinstance(each, peft.tuners.lora.LoraLayer) for each in ends):
        # A LoRA on one of two tied layers must stay out of the other.
        head = getattr(ends[1], "base_layer", ends[1])
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return adapted.merge_and_unload().requires_grad_(True)
