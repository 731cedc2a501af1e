"""The start of the campaign that `./run faults` runs: each kind of fault under each launcher."""

import signal

import pytest
from campaign import KINDS, LAUNCHERS, Fault, run_campaign, try_fault
from elastic_campaign import run_elastic_campaign

from namespaces import NoNamespacesError


@pytest.mark.alone
@pytest.mark.timeout(400)
def test_each_kind_of_fault_holds_under_our_launcher_and_mpirun():
    count = len(KINDS) * len(LAUNCHERS)
    assert run_campaign(range(count), seed=0) == count


@pytest.mark.alone
def test_an_elastic_job_on_four_hosts_keeps_its_bits():
    try:
        run_elastic_campaign(events=6, seed=0)
    except NoNamespacesError as error:
        pytest.skip(str(error))


def test_a_fault_does_not_hold_if_the_resumed_run_has_other_bits(tmp_path):
    fault = Fault("lockstep launch", "rank", signal.SIGKILL, rank=1, phase="training", fraction=0)
    with pytest.raises(AssertionError, match="other bits"):
        try_fault(fault, {"training": 0}, (b"other weights", "0.5"), tmp_path)
