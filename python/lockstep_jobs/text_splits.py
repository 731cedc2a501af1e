"""Which texts are trained on, and which are kept for validation."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .errors import JobError
from .labels import fold, key_of
from .rows import names_of, shown
from .tables import splits_of, to_score, to_train_on
from .text_tables import Text, TextTables

_USUAL_SHARE = 0.1
_MOST_CLASSES_SHOWN = 20


class Splits(NamedTuple):
    classes: list[str]
    train: list[Text]
    validation: list[Text]
    usual_share: float | None  # What is held out if the job does not say, unless the data has its own split.
    notes: list[str]


def read_splits(job: Mapping[str, Any]) -> Splits:
    reader, data, asked = TextTables(job), Path(job["data"]), job.get("validation")
    files = splits_of(data)
    found = sorted(file for shards in files.values() for file in shards)
    used = to_train_on(files, data)
    train, classes = reader.to_train_on(used)
    origin = f"Training is on {names_of(used)}, and validation on"

    validation, own = [], files.get("validation") or files.get("test")
    if isinstance(asked, str):
        validation = read_to_score(reader, Path(asked), classes)
    elif asked is None and own:
        validation = reader.to_score(reader.read(own, needs_labels="validation" in files), classes)
        used = used + own

    usual_share = None if own and (asked is not None or validation) else _USUAL_SHARE
    if validation:
        reader.notes.append(f"{origin} {names_of(sorted({text.place.file for text in validation}))}.")
        known = {fold(text.text) for text in train}
        if seen := sum(fold(text.text) in known for text in validation):
            effect = (
                "so the scores are those of the training data"
                if seen == len(validation)
                else "which flatters the scores"
            )
            reader.notes.append(f"{seen:,} of the {len(validation):,} validation texts are also trained on, {effect}.")
    else:
        share = _USUAL_SHARE if asked is None else float(asked)
        train, validation = hold_out(train, share, job.get("seed", 0))
        reader.notes.append(f"{origin} {100 * share:g}% of each class, with equal texts on one side.")
    if unused := sorted(set(found) - {*used, *(text.place.file for text in validation)}):
        reader.notes.append(f"Not used: {names_of(unused)}.")
    return Splits(classes, train, validation, usual_share, [_describe(classes, train), *reader.notes])


def read_to_score(reader: TextTables, path: Path, classes: Sequence[str]) -> list[Text]:
    chosen = to_score(splits_of(path))
    if texts := reader.to_score(reader.read(chosen), classes):
        return texts
    raise JobError(f"{str(chosen[0])!r} has no labelled text")


def hold_out(texts: Sequence[Text], share: float, seed: int) -> tuple[list[Text], list[Text]]:
    """The rest, and that share of each class's distinct texts. The order of the rows does not matter."""
    salt = f"{seed} ".encode()
    draws = [hashlib.blake2b(salt + fold(text.text).encode(), digest_size=12).digest() for text in texts]
    key_by_draw: dict[bytes, str] = {}
    for draw, text in zip(draws, texts, strict=True):
        key_by_draw[draw] = min(key_by_draw.get(draw, text.key), text.key)
    by_class = defaultdict(list)
    for draw, key in sorted(key_by_draw.items()):
        by_class[key].append(draw)

    # What one class's rounding leaves over goes to the next. Each keeps a text to train on.
    held: set[bytes] = set()
    met = 0
    for members in sorted(by_class.values(), key=len):
        met += len(members)
        wanted = max(round(share * met), 1 if met == len(key_by_draw) else 0)
        held.update(members[: min(wanted - len(held), len(members) - 1)])
    if not held:
        raise JobError(
            "no class has two different texts, so none can be kept for validation. Add more, or set validation="
        )
    return (
        [text for draw, text in zip(draws, texts, strict=True) if draw not in held],
        [text for draw, text in zip(draws, texts, strict=True) if draw in held],
    )


def _describe(classes: Sequence[str], train: Sequence[Text]) -> str:
    counts = Counter(text.key for text in train)
    each = [f"{shown(name)} {counts[key_of(name)]:,}" for name in classes[:_MOST_CLASSES_SHOWN]]
    if rest := [counts[key_of(name)] for name in classes[_MOST_CLASSES_SHOWN:]]:
        each.append(f"and {min(rest):,} to {max(rest):,} in each of {len(rest):,} more")
    return f"Texts to train on, by class: {', '.join(each)}."
