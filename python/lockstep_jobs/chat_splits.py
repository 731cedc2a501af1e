"""Writes the samples to train on and to validate with, as the raw files that the ranks map."""

import contextlib
import hashlib
import shutil
from array import array
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .chat_encoder import Encoder, settings_of
from .chat_prompts import prompt_of
from .chat_rows import content_of
from .chat_samples import Sample, Samples, describe
from .chat_sources import Data, files_to_score
from .errors import JobError
from .rows import names_of

_FILES = ("tokens.int32", "learnt.uint8", "starts.int64")

# By default. More would cost time and data, and tell little more.
_USUAL_SHARE = 0.1
_MOST_HELD_OUT = 1000

_PROMPTS_KEPT = 4


class Written(NamedTuple):
    notes: list[str]
    defaults: dict[str, float]
    samples: int  # To train on.
    largest_token: int


class _Split:
    """Writes samples. Each gets a draw, which is a random number that depends only on the seed and on its row."""

    def __init__(self, samples: Iterable[Sample], seed: int, folder: Path) -> None:
        self.largest_token = 0
        self.lowest: dict[int, Sample] = {}
        draws, example, digest = array("Q"), None, b""
        with _writing(folder) as write:
            for sample in samples:
                if sample.example is not example:
                    example, digest = sample.example, hashlib.blake2b(content_of(sample.example)).digest()
                draw = hashlib.blake2b(digest + f"{seed} {sample.window}".encode(), digest_size=8).digest()
                draws.append(int.from_bytes(draw, "big"))
                write(sample.tokens.tobytes(), sample.learnt)
                self.largest_token = max(self.largest_token, max(sample.tokens))
                self.lowest[draws[-1]] = sample
                if len(self.lowest) > _PROMPTS_KEPT:
                    del self.lowest[max(self.lowest)]
        self.draws = np.frombuffer(draws, np.uint64)


def write_splits(job: Mapping[str, Any], data: Data, encoder: Encoder, max_length: int, folder: Path) -> Written:
    """Writes train/ and validation/, and what `Encoder.of_run` and `kept_prompts` read."""
    seed, samples = job.get("seed", 0), Samples(data.train, encoder, max_length)
    train = _Split(samples, seed, folder / "train")
    notes, distinct = samples.notes(), np.unique(train.draws)
    usual_share = min(_USUAL_SHARE, float(f"{_MOST_HELD_OUT / len(distinct):.2g}"))

    if data.validation:
        samples = Samples(data.validation, encoder, max_length)
        validation = _Split(samples, seed, folder / "validation")
        held, origin = validation.draws, f"of {names_of(data.validation)}"
        notes += samples.notes()
        if seen := np.isin(held, distinct).sum():
            notes.append(
                f"{seen:,} of the {len(held):,} validation samples are also trained on, which flatters the loss."
            )
    else:
        if len(distinct) < 2:
            raise JobError(
                "the data gives only one distinct sample, so none can be kept for validation. Add more, name other "
                "data with validation=, or divide a long text with a lower max_length"
            )
        wanted = round(job.get("validation", usual_share) * len(distinct))
        count = min(max(wanted, 1), len(distinct) - 1)
        # A short text may have one window with most of its tokens, which must be trained on.
        lengths = _lengths(folder / "train")
        candidates = np.setdiff1d(distinct, train.draws[2 * lengths > lengths.sum()])
        is_held = np.isin(train.draws, candidates[:count])
        _hold_out(is_held, folder)
        validation, held, origin = train, train.draws[is_held], "held out from it"

    to_train, to_validate = _lengths(folder / "train"), _lengths(folder / "validation")
    training = f"Training is on {_sized(to_train)} of {names_of(data.train)}"
    notes.insert(0, f"{training}, and validation on {_sized(to_validate)} {origin}.")
    if data.unused:
        notes.append(f"Not used: {names_of(data.unused)}.")
    with contextlib.closing(_read(folder / "train")) as trained:
        tokens, learnt = next(trained)
    prompts = [
        prompt_of(sample, encoder) for draw, sample in sorted(validation.lowest.items()) if np.uint64(draw) in held
    ]
    encoder.save(
        folder, max_length=max_length, prompts=[each for each in prompts if each and len(each.tokens) < max_length]
    )
    return Written(
        [*dict.fromkeys(notes), *encoder.notes, describe(array("i", tokens), learnt, encoder)],
        {} if data.has_own_split else {"validation": usual_share},
        len(to_train),
        max(train.largest_token, validation.largest_token),
    )


def write_to_score(sources: Sequence[str], prepared: Path, folder: Path) -> list[str]:
    """Returns notes."""
    files = [file for source in sources for file in files_to_score(Path(source))]
    samples = Samples(files, Encoder.of_run(prepared), settings_of(prepared)["max_length"])
    with _writing(folder) as write:
        for sample in samples:
            write(sample.tokens.tobytes(), sample.learnt)
    return samples.notes()


def _lengths(folder: Path) -> Any:
    return np.diff(np.fromfile(folder / _FILES[2], np.int64))


def _sized(lengths: Any) -> str:
    return f"{len(lengths):,} sample{'s' * (len(lengths) > 1)} ({lengths.sum():,} tokens)"


def _hold_out(is_held: Iterable[bool], folder: Path) -> None:
    """Moves those samples from train/ to validation/."""
    whole = (folder / "train").rename(folder / "whole")
    with _writing(folder / "train") as keep, _writing(folder / "validation") as hold:
        for is_so, sample in zip(is_held, _read(whole), strict=True):
            (hold if is_so else keep)(*sample)
    shutil.rmtree(whole)


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[Callable[[bytes, bytes], None]]:
    def write(sample: bytes, marks: bytes) -> None:
        tokens.write(sample)
        learnt.write(marks)
        starts.write(array("q", [learnt.tell()]))

    try:
        folder.mkdir(exist_ok=True)
        with contextlib.ExitStack() as stack:
            tokens, learnt, starts = (stack.enter_context((folder / name).open("wb")) for name in _FILES)
            write(b"", b"")
            yield write
    except OSError as error:
        raise JobError(f"cannot write the tokens into {str(folder)!r}: {error.strerror}") from error


def _read(folder: Path) -> Generator[tuple[bytes, bytes], None, None]:
    with (folder / _FILES[0]).open("rb") as tokens, (folder / _FILES[1]).open("rb") as learnt:
        for length in map(int, _lengths(folder)):
            yield tokens.read(4 * length), learnt.read(length)
