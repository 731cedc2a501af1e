"""Makes a job's language model ready to train, and writes all of the result but its trained values."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers

from . import huggingface, language_trials, lora
from .errors import JobError
from .generation import save_settings
from .saved_models import ADAPTER_WEIGHTS, BuiltModel, SavedModel
from .untrained_tokens import tokens_to_train

# Attention costs the square of the length, so a longer one must be asked for.
_LONGEST_BY_DEFAULT = 2048


def choose_length(job: Mapping[str, Any], config: Any) -> tuple[int, int]:
    """The job's max_length, and its default."""
    most = language_trials.most_tokens(config)
    usual = min(most or _LONGEST_BY_DEFAULT, _LONGEST_BY_DEFAULT)
    max_length = job.get("max_length", usual)
    if most and max_length > most:
        raise JobError(f"max_length is {max_length}, and the model {job['model']!r} takes at most {most} tokens")
    return max_length, usual


def check_vocabulary(job: Mapping[str, Any], config: Any, tokenizer: Any, largest_token: int) -> None:
    size = config.get_text_config().vocab_size
    if largest_token >= size:
        raise JobError(
            f"the data has the token {tokenizer.convert_ids_to_tokens(largest_token)!r}, number {largest_token}, and "
            f"the model {job['model']!r} knows only {size} tokens. Use its own tokenizer, or save it after "
            "resize_token_embeddings(len(tokenizer))"
        )
    if "tokenizer" in job and lora.has_lora(job):
        try:
            own = transformers.AutoTokenizer.from_pretrained(job["model"], trust_remote_code=False).get_vocab()
        except Exception:  # That it has none may be why the job names one.
            return
        given = tokenizer.get_vocab()
        if len(own) > 100 and sum(given.get(token) == number for token, number in own.items()) < len(own) / 2:
            raise JobError(
                f"the tokenizer {job['tokenizer']!r} numbers its tokens otherwise than the model {job['model']!r}, "
                "whose embedding a LoRA does not train. For another chat template, set template"
            )


class Trainee:
    """The model that is exported, with what `prepare` tells of it."""

    def __init__(self, job: Mapping[str, Any], source: SavedModel | BuiltModel, tokenizer: Any, folder: Path) -> None:
        """`folder` has the prepared splits."""
        self._job, self._folder, self._tokenizer = job, folder, tokenizer
        self.notes: list[str] = []
        self.defaults: dict[str, Any] = {}
        if isinstance(source, SavedModel) and lora.has_lora(job):
            self._start_lora(source)
        else:
            self._start_whole(source)
        self.is_pretrained = bool(self._model.name_or_path)

    def export(self, max_length: int, end_tokens: list[int]) -> bool:
        """Returns whether its samples are packed."""
        layout = language_trials.export(self._model, self._job["model"], max_length, self._folder / "model.pt2")
        if not layout.is_packed:
            self.notes.append("Samples are grouped by length and padded, since packing does not suit this model.")
        self._tokenizer.save_pretrained(self._folder / "model")
        save_settings(self._model, end_tokens, layout.keeps_samples_apart, self._folder)
        return layout.is_packed

    def _start_whole(self, source: SavedModel | BuiltModel) -> None:
        self._model = model = source.load_whole()
        huggingface.save_template(model, self._folder / "model")
        own = dict(model.named_parameters()) | dict(model.named_buffers())  # A tied weight is here once.
        self.result = {"file": "model.safetensors", "names": {name: name for name in model.state_dict() if name in own}}
        size = model.num_parameters()
        self.defaults["lr"] = 6e-4 if not model.name_or_path else 5e-5 if size < 1e9 else 1e-5
        self.notes.append(f"All {model.num_parameters(only_trainable=True):,} weights train. A lora key trains fewer.")

    def _start_lora(self, source: SavedModel) -> None:
        base = source.base.load(keeps_16_bits=True).requires_grad_(False)
        if source.adapter:
            adapted, defaults = lora.continued_lora(base, self._job, source)
        else:
            tokens = tokens_to_train(base, self._tokenizer, self._folder / "train")
            adapted, defaults = lora.new_lora(base, self._job, tokens)
            if tokens:
                listed = " ".join(self._tokenizer.convert_ids_to_tokens(tokens))
                self.notes.append(f"The adapter also trains the rows of {listed}, which the model has not learnt.")
        self._model = adapted.get_base_model()
        source.save_adapter(adapted, self._folder / "model")
        self.result = {"file": ADAPTER_WEIGHTS, "names": lora.names_in_adapter(adapted)}
        self.defaults |= defaults | {"lr": 2e-4}
        trained, total = adapted.get_nb_trainable_parameters()
        keys = defaults | dict(self._job)
        self.notes.append(
            f"{'The' if source.adapter else 'A new'} LoRA of rank {keys['lora.r']} on {keys['lora.targets']} trains "
            f"{trained:,} of {total:,} weights." + (" The experts stay frozen." if lora.has_fused_experts(base) else "")
        )
