"""The start of the campaign that `./run faults` runs: each kind of fault under each launcher."""

import signal

import pytest
from campaign import KINDS, LAUNCHERS, Fault, run_campaign, try_fault


@pytest.mark.alone
@pytest.mark.timeout(400)
def test_each_kind_of_fault_holds_under_our_launcher_and_mpirun():
    count = len(KINDS) * len(LAUNCHERS)
    assert run_campaign(range(count), seed=0) == count


def test_a_fault_does_not_hold_if_the_resumed_run_has_other_bits(tmp_path):
    fault = Fault("lockstep launch", "rank", signal.SIGKILL, rank=1, phase="training", fraction=0)
    with pytest.raises(AssertionError, match="other bits"):
        try_fault(fault, {"training": 0}, (b"other weights", "0.5"), tmp_path)
