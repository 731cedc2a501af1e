"""What `haupt sandbox start` runs, without the command's error reports. Never ask for /healthz, which calls home."""

import sys

from haupt.cli.runners.sandbox import start

start(host="127.0.0.1", port=int(sys.argv[1]), workers=1)
