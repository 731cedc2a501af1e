"""The checks of each stage, with their limits in seconds."""

from collections.abc import Callable
from functools import partial

from . import agreement, chats, example, failures, jobs, speed, suites
from .machine import Machine
from .runner import Check
from .subjects import NAMES


def _named(seconds: float, *functions: Callable[[Machine], str]) -> list[Check]:
    return [Check(function.__name__, seconds, function) for function in functions]


def _for_each_model(seconds: float, *functions: Callable[[str, Machine], str]) -> list[Check]:
    return [Check(f"{name}_{each.__name__}", seconds, partial(each, name)) for name in NAMES for each in functions]


STAGES = {
    # Does one GPU give the right answers?
    1: [
        *_named(120, suites.suite_on_one_rank),
        *_for_each_model(120, agreement.exports, agreement.trains_as_in_python),
        *_named(60, example.upload_bandwidth, suites.nccl_collectives),
    ],
    # How fast, and in how much memory?
    2: [
        *_for_each_model(120, speed.steps_beside_eager),
        *_for_each_model(120, speed.steps_compiled),
        *_named(120, speed.small_models_beside_python),
    ],
    # Do several ranks work? The faults come last, since they could leave the GPU unusable.
    3: [
        *_named(120, suites.suite_over_nccl, suites.sharding_over_nccl, suites.sharded_checkpoints_over_nccl),
        *_named(120, suites.suite_over_gloo, suites.exact_mode, suites.peak_of_sharding, suites.under_mpirun),
        *_named(90, example.example_matches_the_cpu, example.each_precision_learns),
        *_named(120, jobs.job_matches_the_cpu, jobs.job_learns_in_16_bits, chats.language_job_follows_python),
        *_named(30, failures.two_nccl_ranks_on_one_gpu),
        *_named(120, failures.failures_end_the_job, failures.gpu_faults_end_the_job),
    ],
}
