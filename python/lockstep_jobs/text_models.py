"""A text classifier with its tokenizer: what lengths it takes, what rate suits it, and its export."""

import inspect
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, PreTrainedModel

import lockstep_export

from . import factories, huggingface
from .errors import JobError
from .tokens import Tokens, load_tokenizer


class TextModel:
    def __init__(self, job: Mapping[str, Any], classes: Sequence[str]) -> None:
        self._source, self._class_count = job["model"], len(classes)
        if self._source.endswith(".pt2"):
            raise JobError(
                "text-classification exports its model itself, and takes no .pt2 file. Set model to a name on the Hub, "
                "a folder or file.py:function"
            )
        if not re.search(r"\.py(:|$)", self._source):
            self.module, self.head = huggingface.classifier(AutoModelForSequenceClassification, self._source, classes)
            self.tokenizer = load_tokenizer(job.get("tokenizer", self._source))
        elif "tokenizer" in job:
            self.tokenizer = load_tokenizer(job["tokenizer"])
            offered = {
                "num_classes": len(classes),
                "vocab_size": len(self.tokenizer),
                "pad_token_id": self.tokenizer.pad_token_id,
            }
            self.module, self.head = factories.build(self._source, **offered).float(), []
        else:
            raise JobError("a model from a function needs a tokenizer. Set tokenizer to a name on the Hub, or a folder")

        self._config = self.module.config.get_text_config() if isinstance(self.module, PreTrainedModel) else None
        self.is_pretrained = self._config is not None and bool(self.module.name_or_path)
        if self._config is not None:
            huggingface.name_classes(self.module.config, classes)
            # A decoder classifies by its last token that is no padding.
            self._config.pad_token_id = self.tokenizer.pad_token_id
            if hasattr(self._config, "use_cache"):
                self._config.use_cache = False
            if self.tokenizer.vocab_size > getattr(self._config, "vocab_size", self.tokenizer.vocab_size):
                raise JobError(
                    f"the tokenizer has more tokens than the model {self._source!r} knows. Use the model's own"
                )

    def most_tokens(self) -> int:
        """A run's tokenizer holds that run's max_length, so the model's own limit comes first."""
        positions: int = getattr(self._config, "max_position_embeddings", None) or 0
        if positions <= 0:
            return int(self.tokenizer.model_max_length)
        table = getattr(getattr(self.module.base_model, "embeddings", None), "position_embeddings", None)
        padding: int | None = getattr(table, "padding_idx", None)
        return positions if padding is None else positions - padding - 1  # RoBERTa counts from after its padding.

    def usual_rate(self) -> float:
        """Deeper and wider encoders diverge at lower rates. DistilBERT has 43 million such weights, and BERT 86."""
        if not self.is_pretrained:
            return 1e-3
        weights = self.module.num_parameters(exclude_embeddings=True)
        return 1e-4 if weights < 15e6 else 5e-5 if weights < 60e6 else 3e-5 if weights < 150e6 else 1e-5

    def ignores_padding(self, tokens: Tokens, max_length: int) -> bool:
        """Whether a text scores the same however far it is padded. A model of transformers must."""
        ids = tokens.ids[: min(tokens.lengths[0], max_length - 1)].tolist()
        padded = self._scores(ids, max_length)
        if padded.shape != (1, self._class_count):
            raise JobError(
                f"the model {self._source!r} gives {list(padded.shape)} for one text, and must give a score for each "
                f"of {self._class_count} classes. Its function can take num_classes"
            )
        try:
            is_alike = torch.allclose(self._scores(ids, max(len(ids), 2)), padded, rtol=1e-3, atol=1e-4)
        except JobError:
            is_alike = False
        if self._config is None:
            return is_alike and self.takes_mask()
        if not is_alike:
            raise JobError(
                f"the model {self._source!r} scores a text differently when it is padded, so its results would depend "
                "on the batches. Choose another, such as distilbert/distilbert-base-uncased"
            )
        return True

    def save(self, folder: Path, tokens: Tokens, max_length: int, is_padded_fully: bool) -> None:
        """Writes model.pt2, and in model/ all but the weights."""
        length = max_length if is_padded_fully else min(max_length, 11)
        rows = [self._inputs(tokens.ids[: min(tokens.lengths[0], length - less)].tolist(), length) for less in (0, 1)]
        ids, mask = (torch.cat(each) for each in zip(*rows, strict=True))
        try:
            lockstep_export.export(
                self.module, (ids,), folder / "model.pt2", self._keywords(mask), dynamic=[] if is_padded_fully else [1]
            )
        except lockstep_export.ExportError as error:
            raise JobError(f"the model {self._source!r} cannot be exported: {error}") from error
        self.tokenizer.model_max_length = max_length
        self.tokenizer.save_pretrained(folder / "model")
        if self._config is not None:
            huggingface.save_template(self.module, folder / "model")

    def takes_mask(self) -> bool:
        return "attention_mask" in inspect.signature(self.module.forward).parameters

    def _keywords(self, mask: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"attention_mask": mask} if self.takes_mask() else {}

    def _inputs(self, ids: list[int], length: int) -> tuple[torch.Tensor, torch.Tensor]:
        padded = torch.tensor([ids + [self.tokenizer.pad_token_id] * (length - len(ids))])
        return padded, (torch.arange(length) < len(ids)).long()[None]

    def _scores(self, ids: list[int], length: int) -> torch.Tensor:
        padded, mask = self._inputs(ids, length)
        try:
            with torch.no_grad():
                output = self.module.eval()(padded, **self._keywords(mask))
            return torch.as_tensor(output["logits"] if isinstance(output, Mapping) else output)
        except Exception as error:
            raise JobError(
                f"the model {self._source!r} must take input_ids of [rows, {length}], and perhaps an attention_mask, "
                f"and return the classes' scores. It fails with {type(error).__name__}: {error}"
            ) from error
