"""A published language model: which files it is, whether they are still the same, and how it is loaded."""

import contextlib
import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import utils
from transformers.modeling_utils import load_state_dict

from .errors import JobError
from .hub import loading
from .huggingface import refuse_quantized


def find_file(source: str, name: str, revision: str | None = None) -> Path | None:
    """In a folder, or else downloaded from the Hub. Without a connection, only a config.json must be in the cache."""
    file = utils.cached_file(
        source,
        name,
        revision=revision,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=name == utils.CONFIG_NAME,
    )
    return Path(file) if file else None


def without_balance_loss(model: Any) -> Any:
    """That loss of a mixture of experts would make each sample's loss depend on the others of its piece."""
    if getattr(config := model.config.get_text_config(), "output_router_logits", False):
        config.output_router_logits = False
    return model


class PublishedModel:
    """A whole model in a folder, or one commit of it on the Hub. Its weights are fetched only when they are needed."""

    def __init__(self, source: str, revision: str | None = None) -> None:
        with loading(source):
            config_file = None if Path(source).is_file() else find_file(source, utils.CONFIG_NAME, revision)
            if not config_file:
                raise JobError(f"the model {source!r} must be a folder with a config.json, such as a run's model/")
            self.name = str(Path(source).resolve()) if Path(source).is_dir() else source
            self.revision = None if Path(source).is_dir() else config_file.parent.name
            self._config_file = config_file
            self.config = transformers.AutoConfig.from_pretrained(config_file.parent, trust_remote_code=False)
        if type(self.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or self.config.is_encoder_decoder:
            raise JobError(
                f"the model {source!r} is a {self.config.model_type!r}, which is no causal language model. Choose one "
                "that AutoModelForCausalLM loads whole, such as HuggingFaceTB/SmolLM2-135M-Instruct"
            )
        refuse_quantized(self.config, source)

    def digest(self) -> str:
        """Of a folder's files. On the Hub the revision says what they are."""
        digest = hashlib.sha256()
        for path in [self._config_file, *self._weight_files()]:
            with path.open("rb") as file:
                while block := file.read(1 << 20):
                    digest.update(block)
        return digest.hexdigest()

    def load(self, keeps_16_bits: bool) -> Any:
        """In float32. With `keeps_16_bits`, matrices that were published so are mapped from their files as they are."""
        with loading(self.name), self._with_published_matrices() if keeps_16_bits else contextlib.nullcontext():
            return self.load_as(torch.float32)

    def load_as(self, dtype: torch.dtype) -> Any:
        with loading(self.name):
            model, report = transformers.AutoModelForCausalLM.from_pretrained(
                self.name,
                revision=self.revision,
                dtype=dtype,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                trust_remote_code=False,
            )
        # transformers fills whatever a checkpoint lacks with random numbers.
        if lacking := sorted({*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}):
            raise JobError(
                f"the weights of {self.name!r} are not those of a {type(model).__name__} of its config.json: they lack "
                f"{lacking[0]!r}. Choose a whole language model, and not a classifier or an encoder"
            )
        return without_balance_loss(model)

    def sizes_by_type(self) -> Counter[torch.dtype]:
        """How many values its files have of each."""
        sizes: Counter[torch.dtype] = Counter()
        for tensor in self._published():
            sizes[tensor.dtype] += tensor.numel()
        return sizes

    @contextlib.contextmanager
    def _with_published_matrices(self) -> Iterator[None]:
        """transformers builds a model without values, and loads each into the type that it finds there.

        Loading all in 16 bits would round what was published in float32, and constants such as Gemma's scale.
        """
        usual = self.sizes_by_type().most_common(1)[0][0]
        # Loading renames, transposes and stacks weights, so it is by their sizes that the others are known.
        others = {each.numel() for each in self._published() if each.dtype != usual and each.is_floating_point()}

        def narrow(_module: torch.nn.Module, _name: str, weight: torch.Tensor) -> None:
            is_usual = not {weight.numel(), weight.shape[-2:].numel()} & others
            if weight.is_meta and weight.dim() > 1 and weight.is_floating_point() and is_usual and usual.itemsize == 2:
                weight.data = weight.data.to(usual)

        with torch.nn.modules.module.register_module_parameter_registration_hook(narrow):
            yield

    def _published(self) -> list[torch.Tensor]:
        """Without their values."""
        with loading(self.name):
            return [each for file in self._weight_files() for each in load_state_dict(file, "meta").values()]

    def _weight_files(self) -> list[Path]:
        with loading(self.name):
            for name in (utils.SAFE_WEIGHTS_NAME, utils.WEIGHTS_NAME):
                if file := find_file(self.name, name, self.revision):
                    return [file]
                if index := find_file(self.name, f"{name}.index.json", self.revision):
                    shards = sorted(set(json.loads(index.read_text())["weight_map"].values()))
                    return [Path(each) for each in utils.hub.cached_files(self.name, shards, revision=self.revision)]
        raise JobError(f"cannot get the weights of the model {self.name!r}: no model.safetensors or pytorch_model.bin")
