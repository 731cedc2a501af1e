"""Compares the graphs with the model, as training will use them."""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch.export import ExportedProgram

from .batches import Inputs, describe_sizes, longer_batches, other_batch, with_rows
from .causes import AUTOCAST_ADVICE, advice_for_failure, likely_cause
from .errors import ExportError, summary_of
from .model_state import Snapshot
from .modes import Modes
from .rehearsal import CHANGE, GRADIENT, Findings, Pass, Rehearsal
from .traits import count_narrow_arithmetic, find_traits

# A difference is put down to rounding if it is within so many times the model's own, in one of so many tries.
_NOISE_FACTOR, _NOISE_TRIES = 3, 3


@dataclass(frozen=True)
class _Difference:
    step: Pass
    name: str = ""
    failure: Exception | None = None


class Comparison:
    def __init__(self, modes: Modes, start: Snapshot, programs: dict[bool, ExportedProgram], example: Inputs) -> None:
        self._modes, self._start, self._programs = modes, start, programs
        traits = find_traits(modes.model, example)
        self._rehearsal = Rehearsal(modes, start, programs, traits)
        self._example = example
        self._rounding = traits.rounding

    def check(self, varies_rows: bool, autocast_askers: Sequence[str]) -> None:
        """Raises ExportError unless the graphs give the model's results."""
        example, programs = self._example, list(self._programs.values())
        batch = other_batch(example, programs) if varies_rows else example
        self._check_steps(batch)
        takes_one_row = varies_rows and self._check_one_row(with_rows(example, 1))
        longer = longer_batches(batch, programs)
        longer = [with_rows(each, 1) for each in longer] if takes_one_row else longer
        if len(longer) == 1 or not self._is_plainly_alike_under_autocast(longer[-1]):
            self._check_autocast(longer, autocast_askers)

    def _check_steps(self, batch: Inputs) -> None:
        """The second round shows what the first has left behind, such as a cache that is stale."""
        passes = [
            Pass(training, batch, after_step=training, backward=is_first)
            for is_first in (True, False)
            for training in (True, False)
        ]
        found = self._find_difference(passes, list(self._rehearsal.of_model(passes)))
        if found is None:
            return
        if found.failure:
            raise ExportError(f"{found.step.mode}, the graph fails{advice_for_failure(found.failure)}")
        self._start.restore()
        cause = likely_cause(self._modes, found.step, found.name)
        raise ExportError(f"{found.step.mode}, the graph and the model differ in {found.name}. {cause}")

    def _check_one_row(self, row: Inputs) -> bool:
        """Whether both take one row alike. A rank's one row is part of a larger batch, so the graph is right for it."""
        is_alike = True
        for step in (Pass(True, row), Pass(False, row)):
            expected = self._if_model_can([step])  # A batch norm cannot.
            found = expected and self._find_difference([step], expected)
            is_alike = is_alike and bool(expected) and not found
            if found:
                warnings.warn(
                    f"{step.mode}, the model treats a batch of one row specially, and the graph does not: see "
                    f"{found.name or found.failure}",
                    stacklevel=5,
                )
        return is_alike

    def _is_plainly_alike_under_autocast(self, short: Inputs) -> bool:
        """A long batch is slow, and shows more only if the graphs compute in bfloat16 what the model does not."""
        passes = _under_autocast(short)
        expected: list[Findings] = []
        try:
            in_model = count_narrow_arithmetic(lambda: expected.extend(self._rehearsal.of_model(passes)))
            actual: list[Findings] = []
            in_graphs = count_narrow_arithmetic(lambda: actual.extend(self._rehearsal.of_graphs(passes)))
        except Exception:
            return False
        return in_graphs <= in_model and not self._find_difference(passes, expected, iter(actual))

    def _check_autocast(self, batches: list[Inputs], askers: Sequence[str]) -> None:
        """On the first batch that the model can take: a table of positions may be too short for the others."""
        for batch in batches:
            passes = _under_autocast(batch)
            if expected := self._if_model_can(passes):
                break
        if not expected or not (found := self._find_difference(passes, expected)):
            return
        setting = f"{found.step.mode} under bfloat16 autocast, with {describe_sizes(batch)}"
        if found.failure:
            # Lockstep fails in the same way at the first step, and the file is right in float32.
            warnings.warn(f"{setting}, the graph fails{advice_for_failure(found.failure)}", stacklevel=5)
            return
        asks = f"It asks whether autocast is on at {askers[0]}. " if askers else ""
        raise ExportError(f"{setting}, the graph and the model differ in {found.name}. {asks}{AUTOCAST_ADVICE}")

    def _if_model_can(self, passes: Sequence[Pass]) -> list[Findings]:
        try:
            return list(self._rehearsal.of_model(passes))
        except Exception:
            return []

    def _find_difference(
        self, passes: Sequence[Pass], expected: list[Findings], actual: Iterator[Findings] | None = None
    ) -> _Difference | None:
        rounding = max(self._rounding, torch.finfo(torch.bfloat16).eps if passes[0].autocast else 0)
        distances: dict[tuple[int, str], float] = {}
        actual = actual or self._rehearsal.of_graphs(passes)
        for place, (step, wanted) in enumerate(zip(passes, expected, strict=True)):
            try:
                found = next(actual)
            except Exception as error:
                return _Difference(step, summary_of(error), error)
            for name, least in _least_tolerances(wanted, rounding).items():
                # A buffer that only eval() fills is no part of the graphs' state.
                is_absent = name.startswith(CHANGE) and name not in found
                if (distance := wanted[name].size() if is_absent else wanted[name].distance(found.get(name))) > least:
                    distances[place, name] = distance

        for seed in range(1, _NOISE_TRIES + 1):
            if not distances:
                break
            noisy = list(self._rehearsal.of_model(passes[: max(distances)[0] + 1], rounding, seed))
            for place, name in list(distances):
                noise = expected[place][name].distance(noisy[place].get(name))
                if noise < math.inf and distances[place, name] <= _NOISE_FACTOR * noise:
                    del distances[place, name]
        return next((_Difference(passes[place], name) for place, name in distances), None)


def _under_autocast(batch: Inputs) -> list[Pass]:
    return [Pass(training, batch, after_step=training, autocast=True) for training in (True, False)]


def _least_tolerances(findings: Findings, rounding: float) -> dict[str, float]:
    """What passes without a measurement of the model's noise, which takes several more runs."""
    fraction = max(1e-4, rounding)
    # Some gradients are 0 but for rounding, so each is judged beside the largest too.
    largest = max((each.size() for name, each in findings.items() if name.startswith(GRADIENT)), default=0.0)
    return {
        name: fraction * max(each.size(), largest / 100 if name.startswith(GRADIENT) else 0)
        for name, each in findings.items()
    }
