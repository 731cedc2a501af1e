"""What the readers share. Each runs in its vendor's environment, and describes runs to the tests in one form."""

import json
import sys
from collections import defaultdict
from pathlib import Path


def new_run():
    """A series is a list of [step, value], and a histogram the latest [step, counts]."""
    return {"series": defaultdict(list), "histograms": {}, "parameters": {}, "status": None}


def answer(read):
    """The command line has a file for the answer, and then the runs, as the vendor identifies them."""
    Path(sys.argv[1]).write_text(json.dumps([read(run) for run in sys.argv[2:]]))
