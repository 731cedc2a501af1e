"""Greedy answers of a language model, through transformers."""

import contextlib
import copy
import itertools
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import GenerationConfig

from lockstep_export.archive import restore_trainable

from .chat_encoder import Encoder
from .chat_prompts import Prompt, kept_prompts
from .errors import JobError
from .language_trials import positions_of
from .saved_models import SavedModel

_SETTINGS = "generation.json"
_ROWS_AT_ONCE, _TOKENS_AT_ONCE = 16, 16384

# The report's answers, before training and again after it, take about this much.
_REPORT_TOKENS, _REPORT_SECONDS = 96, 15.0


class Answer(NamedTuple):
    text: str
    is_whole: bool


def save_settings(model: Any, end_tokens: Sequence[int], keeps_samples_apart: bool, prepared: Path) -> None:
    """A base model's own settings would not stop at the end of a turn."""
    config = copy.deepcopy(model.generation_config)
    own = [config.eos_token_id] if isinstance(config.eos_token_id, int) else config.eos_token_id or []
    config.eos_token_id = list(dict.fromkeys([*end_tokens, *own]))
    config._from_model_config = False
    config.to_json_file(prepared / "model" / "generation_config.json")  # save_pretrained refuses many published ones.
    # A model that keeps packed samples apart follows its mask and positions, so it can be padded on the left.
    rows = _ROWS_AT_ONCE if keeps_samples_apart else 1
    trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
    settings = {"end_tokens": config.eos_token_id, "rows": rows, "trained": trained}
    (prepared / _SETTINGS).write_text(json.dumps(settings))


def compare_answers(job: Mapping[str, Any], saved: SavedModel, prepared: Path) -> list[dict[str, str]]:
    """For the report."""
    prompts = kept_prompts(prepared)
    generator = Generator(job, saved, Encoder.of_run(prepared), prepared)
    after = generator.answer_briefly(prompts)
    generator.forget_training()
    return [
        {"prompt": prompt.shown, "expected": prompt.expected, "before": old, "after": new}
        for prompt, old, new in zip(prompts, generator.answer_briefly(prompts), after, strict=True)
    ]


class Generator:
    def __init__(self, job: Mapping[str, Any], saved: SavedModel, encoder: Encoder, prepared: Path) -> None:
        self._encoder, self._prepared, self._most_new = encoder, prepared, job["max_new_tokens"]
        self._settings = json.loads((prepared / _SETTINGS).read_text())
        self._positions = positions_of(saved.config)
        self._device = "cuda" if job.get("device") != "cpu" and torch.cuda.is_available() else "cpu"
        self._model = saved.load_to_generate().eval()
        try:
            self._model.to(self._device)
        except torch.OutOfMemoryError as error:
            raise JobError("the model does not fit on one GPU. Generate with device=cpu") from error
        # Published settings would sample, and punish repeats.
        self._model.generation_config = GenerationConfig(do_sample=False, eos_token_id=self._settings["end_tokens"])

    def answer(self, prompts: Sequence[Prompt]) -> list[Answer]:
        return self._answer(prompts, self._most_new, seconds=None)

    def forget_training(self) -> None:
        restore_trainable(self._model, self._settings["trained"], self._prepared / "model.pt2")

    def answer_briefly(self, prompts: Sequence[Prompt]) -> list[str]:
        # transformers looks at the clock only between tokens, and the first can take minutes.
        with _deadline(2 * _REPORT_SECONDS):
            answers = self._answer(prompts, min(self._most_new, _REPORT_TOKENS), _REPORT_SECONDS)
        return [each.text if each.is_whole else f"{each.text}…" for each in answers]

    def _answer(self, prompts: Sequence[Prompt], most_new: int, seconds: float | None) -> list[Answer]:
        for prompt in prompts:
            self._check(prompt)
        answers: dict[int, Answer] = {}
        end = time.monotonic() + (seconds or 0)
        for room, places in self._batches([len(prompt.tokens) for prompt in prompts], most_new):
            left = seconds and end - time.monotonic()
            rows = self._continue([prompts[place].tokens for place in places], room, left)
            answers |= dict(zip(places, rows, strict=True))
        return [answers[place] for place in range(len(prompts))]

    def _check(self, prompt: Prompt) -> None:
        if self._positions and len(prompt.tokens) >= self._positions:
            raise JobError(
                f"{prompt.place} has {len(prompt.tokens):,} tokens, which leaves no room for an answer in the model's "
                f"{self._positions:,}. Shorten it"
            )
        if max(prompt.tokens) >= self._model.config.get_text_config().vocab_size:
            token = self._encoder.tokenizer.convert_ids_to_tokens(max(prompt.tokens))
            raise JobError(f"{prompt.place} has the token {token!r}, which the model does not know. Remove it")

    def _batches(self, lengths: list[int], most_new: int) -> Iterator[tuple[int, list[int]]]:
        """The places of prompts of like length, which all have room for the same number of new tokens."""

        def room(place: int) -> int:
            return min(most_new, self._positions - lengths[place]) if self._positions else most_new

        for new, group in itertools.groupby(sorted(range(len(lengths)), key=lengths.__getitem__), room):
            batch: list[int] = []
            for place in group:
                tokens = (len(batch) + 1) * (lengths[place] + new)
                if batch and (len(batch) == self._settings["rows"] or tokens > _TOKENS_AT_ONCE):
                    yield new, batch
                    batch = []
                batch.append(place)
            yield new, batch

    def _continue(self, rows: list[list[int]], most_new: int, seconds: float | None) -> list[Answer]:
        ends, length = self._settings["end_tokens"], max(map(len, rows))
        ids = torch.tensor([[0] * (length - len(row)) + row for row in rows], device=self._device)
        mask = torch.tensor([[0] * (length - len(row)) + [1] * len(row) for row in rows], device=self._device)
        try:
            ids = self._model.generate(
                ids, attention_mask=mask, max_new_tokens=most_new, max_time=seconds, pad_token_id=0, use_cache=True
            )
        except TimeoutError:
            pass
        except torch.OutOfMemoryError as error:
            raise JobError("the GPU's memory does not hold these answers. Generate with device=cpu") from error
        except Exception as error:
            raise JobError(f"transformers cannot generate with this model: {type(error).__name__}: {error}") from error
        answers = []
        for row in ids[:, length:].tolist():
            tokens = list(itertools.takewhile(lambda token: token not in ends, row))
            answers.append(Answer(self._encoder.decode(tokens), is_whole=len(tokens) < len(row)))
        return answers


@contextlib.contextmanager
def _deadline(seconds: float) -> Iterator[None]:
    """After it, the next layer that is called raises TimeoutError."""
    end = time.monotonic() + seconds

    def check(*_: object) -> None:
        if time.monotonic() > end:
            raise TimeoutError

    with torch.nn.modules.module.register_module_forward_pre_hook(check):
        yield
