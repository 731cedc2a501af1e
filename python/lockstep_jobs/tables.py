"""Reads CSV, TSV, JSON Lines and Parquet a row at a time, and finds the tables of a folder."""

import functools
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from . import delimited
from .errors import JobError
from .rows import Columns, Place, Row, lines_of, listed, names_of, reading

TEXT_SUFFIXES = ("", ".txt")

_KINDS = "CSV, TSV, JSON Lines or Parquet"
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def read(file: Path, columns: Columns) -> Iterator[Row]:
    reader = delimited.read if file.suffix.lower() in TEXT_SUFFIXES else READERS.get(file.suffix.lower())
    if reader is None:
        raise JobError(f"{str(file)!r} is a {file.suffix} file, and a table must be {_KINDS}. Unpack or save it as one")
    with reading(file):
        yield from reader(file, columns)


def splits_of(path: Path, or_texts: bool = False) -> dict[str, list[Path]]:
    """The tables at `path` by the split that their names give: "train", "validation", "test", or else "".

    With `or_texts`, a folder without tables may have .txt files.
    """
    if not path.is_dir():
        return {"": [path]}
    try:
        files = list(_files_in(path, set()))
    except OSError as error:
        raise JobError(f"cannot read {error.filename!r}: {error.strerror}") from error
    tables = sorted(file for file in files if file.suffix.lower() in READERS)
    if or_texts and not tables and (texts := [file for file in files if file.suffix.lower() == ".txt"]):
        # A story's title may have such a word as "train" by chance.
        named = [_split_named_by(file.relative_to(path)) for file in texts]
        return _grouped(texts, named) if all(named) else {"": texts}
    if not tables:
        others = listed(sorted(file.name for file in files), 3) or "no files"
        raise JobError(f"the folder {str(path)!r} has no table in {_KINDS}. It has {others}")

    # Beside other tables, a .json file describes them.
    tables = [file for file in tables if file.suffix.lower() != ".json"] or tables
    splits = _grouped(tables, [_split_named_by(file.relative_to(path)) for file in tables])
    for shards in splits.values():
        by_stem = {shard.with_suffix(""): shard for shard in shards}
        if twin := next((shard for shard in shards if by_stem[shard.with_suffix("")] != shard), None):
            other = by_stem[twin.with_suffix("")]
            raise JobError(f"{str(twin)!r} and {other.name!r} seem to be one table in two forms. Name or keep only one")
    return splits


def to_train_on(splits: dict[str, list[Path]], path: Path) -> list[Path]:
    """Of the splits of `path`."""
    if files := splits.get("train") or splits.get(""):
        return files
    found = sorted(file for files in splits.values() for file in files)
    raise JobError(f"the folder {str(path)!r} has nothing to train on, but only {names_of(found)}")


def to_score(splits: dict[str, list[Path]]) -> list[Path]:
    return next(splits[split] for split in ("validation", "test", "", "train") if split in splits)


def _grouped(files: list[Path], names: list[str]) -> dict[str, list[Path]]:
    splits = defaultdict(list)
    for file, name in zip(files, names, strict=True):
        splits[name].append(file)
    return dict(splits)


def _files_in(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Without litter, and without the logs of runs. A folder that links lead to again counts once."""
    seen.add(folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name.startswith((".", "~$", "__MACOSX")):
            continue
        if not path.is_dir():
            yield path
        elif path.resolve() not in seen and not (path / "prepared/model.pt2").exists():
            yield from _files_in(path, seen)


def _split_named_by(path: Path) -> str:
    """By the outermost part that names just one."""
    for part in path.parts:
        words = re.findall("[A-Z]?[a-z]+|[A-Z]+", part)
        if len(named := {_SPLITS.get(word.lower()) for word in words} - {None}) == 1:
            return named.pop() or ""
    return ""


def _read_json(file: Path, columns: Columns) -> Iterator[Row]:
    """A row may lack a column, as writers leave out what is null, but some row must have it."""
    among = functools.lru_cache(64)(lambda names: columns.among(names, f"a row of {str(file)!r}"))
    first, lacking = None, set(columns.required)
    for place, value in _json_values(file):
        if not isinstance(value, dict):
            raise JobError(f'{place} must be an object, such as {{"text": "..."}}')
        names = tuple(value)
        cells = {name: value[names[position]] for name, position in among(names).items()}
        first, lacking = first or (names, place), lacking - cells.keys()
        yield Row(place, cells, names)
    if first and lacking:
        columns.check(*first)


def _json_values(file: Path) -> Iterator[tuple[Place, Any]]:
    """Those of its lines, or of the one array that it is. An array must fit in memory."""
    lines = ((Place(file, number), line.strip()) for number, line in lines_of(file) if line.strip())
    for index, (place, line) in enumerate(lines):
        if index == 0 and line.startswith("["):
            array = _parse("".join(each for _, each in lines_of(file)), Place(file, 1))
            yield from ((Place(file, item, "item"), value) for item, value in enumerate(array, 1))
            return
        yield place, _parse(line, place)


def _parse(text: str, start: Place) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        place = start._replace(number=start.number + getattr(error, "lineno", 1) - 1)
        raise JobError(
            f"{place} is not JSON: {getattr(error, 'msg', error)}. The file must have an object on each line, or be "
            "one array of objects"
        ) from error


def _read_parquet(file: Path, columns: Columns) -> Iterator[Row]:
    import pyarrow.parquet  # Only this kind needs it.

    try:
        with pyarrow.parquet.ParquetFile(file, pre_buffer=False) as table:
            schema = table.schema_arrow
            names = schema.names
            positions = columns.check(names, repr(str(file)))
            stored = {name: names[position] for name, position in positions.items()}
            classes = {name: _class_names(schema, column) for name, column in stored.items()}
            batches = table.iter_batches(1024, columns=sorted(set(stored.values())))
            for number, row in enumerate(itertools.chain.from_iterable(batch.to_pylist() for batch in batches), 1):
                cells = {name: row[column] for name, column in stored.items()}
                cells |= {name: labels.get(cells[name]) for name, labels in classes.items() if labels}
                yield Row(Place(file, number, "row"), cells, names)
    except (pyarrow.ArrowException, ValueError) as error:
        raise JobError(f"cannot read {str(file)!r} as Parquet: {error}") from error


def _class_names(schema: Any, column: str) -> dict[int, str]:
    """Hugging Face's datasets store a ClassLabel as its number, which is -1 for none."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    feature = features.get(column)
    is_numbered = isinstance(feature, dict) and str(schema.field(column).type).startswith(("int", "uint"))
    return dict(enumerate(feature.get("names", ()))) if is_numbered else {}


READERS: dict[str, Callable[[Path, Columns], Iterator[Row]]] = {
    **dict.fromkeys((".csv", ".tsv", ".tab"), delimited.read),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), _read_json),
    **dict.fromkeys((".parquet", ".pq"), _read_parquet),
}
