"""Explains why a model could not be had from the Hugging Face Hub, or from a folder."""

import contextlib
from collections.abc import Iterator
from typing import Any

from huggingface_hub import errors

from .errors import JobError

_NO_SUCH_MODEL = "there is no such folder, nor such a model on the Hugging Face Hub. Check its spelling"

# The first of these that has led to an error explains it.
_CAUSES: list[tuple[Any, str]] = [
    (errors.GatedRepoError, "it is gated. Accept its terms on the Hugging Face Hub, and log in with `hf auth login`"),
    (errors.RepositoryNotFoundError, f"{_NO_SUCH_MODEL}. For a private one, log in with `hf auth login`"),
    (errors.HFValidationError, _NO_SUCH_MODEL),
    (errors.HfHubHTTPError, "there is no such folder, and the Hugging Face Hub does not give it. Check its spelling"),
    (
        (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled),
        "there is no such folder, and the Hugging Face Hub cannot be reached. Connect to it, or name a model's folder",
    ),
]


@contextlib.contextmanager
def loading(source: str, what: str = "model") -> Iterator[None]:
    """Turns a failure to load `source` into a JobError."""
    try:
        yield
    except JobError:
        raise
    except Exception as error:
        raise JobError(f"cannot load the {what} {source!r}: {_reason_for(error)}") from error


def _reason_for(error: BaseException) -> str:
    chain = [error]
    while earlier := chain[-1].__cause__ or chain[-1].__context__:
        chain.append(earlier)
    for kind, reason in _CAUSES:
        if any(isinstance(each, kind) for each in chain):
            return reason
    if "trust_remote_code" in str(error):
        return "it needs code of its own, which Lockstep does not run. Load it yourself, with model=file.py:function"
    return " ".join(str(error).split())[:400] or type(error).__name__
