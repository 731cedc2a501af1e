"""An elastic job of `resumable`, whose nodes each have a folder of their own."""

import contextlib
import os
import re
import signal

from jobs import Job, launch, succeed, wait_until

PROGRAM = ["resumable", "--out", "out", "--epochs", 150, "--checkpoint-every", 10]
NODE_TIMEOUT = 3
STARTED = r"rank 0 is process \d+ from iteration (\d+)"


def result_in(folder):
    return (folder / "out/model.safetensors").read_bytes(), (folder / "out/accuracy.txt").read_text()


def undisturbed(folder, *flags):
    succeed([*PROGRAM, *flags], cwd=folder)
    return result_in(folder)


def send_to_node(node, number):
    """The launcher goes first, so that it cannot report what becomes of its ranks."""
    node.process.send_signal(number)
    for process in node.processes():
        with contextlib.suppress(ProcessLookupError):
            os.kill(process, number)


class ElasticJob(contextlib.ExitStack):
    """It trains slowly until `finish`, so that it outlasts whatever is done to it."""

    def __init__(self, folder, endpoint, launcher_flags, program_flags):
        super().__init__()
        self.folder = folder
        self.endpoint = endpoint
        self.launcher_flags = ["--last-call", 1, "--node-timeout", NODE_TIMEOUT, *launcher_flags]
        self.program = [*PROGRAM, "--pause", 0.1, "--hurry", folder / "hurry", *program_flags]

    def start(self, name, *flags, ranks=1, host=()):
        (self.folder / name).mkdir(exist_ok=True)
        launcher = launch(ranks, "--rdzv-endpoint", self.endpoint, *self.launcher_flags)
        home = {"XDG_CONFIG_HOME": self.folder / "settings"}  # For the file with the secret.
        return self.enter_context(Job([*host, *launcher, *self.program, *flags], home, cwd=self.folder / name))

    def start_first(self, name, *flags, **options):
        """On one machine any launcher could take the endpoint, so the others must come later."""
        self.first = self.start(name, *flags, **options)
        self.first_folder = self.folder / name
        wait_until(lambda: "waiting for nodes" in self.first.output, lambda: self.first.output)
        return self.first

    @property
    def starts(self):
        """The iteration from which each attempt trained."""
        return [int(number) for number in re.findall(STARTED, self.first.output)]

    def await_training(self, nodes):
        """Until the latest attempt has so many nodes, and is training."""

        def is_training():
            assert self.first.process.poll() is None, self.first.output
            latest = re.split(r"lockstep: (?:starting|going on) with ", self.first.output)[-1]
            return latest.startswith(f"{nodes} node") and re.search(STARTED, latest) and "lockstep: " not in latest

        wait_until(is_training, lambda: f"{nodes} nodes to train:\n{self.first.output}")

    def finish(self, *others):
        (self.folder / "hurry").touch()
        for node in (self.first, *others):
            assert node.finish().status == 0, node.output
        return result_in(self.first_folder)


def kill(node):
    send_to_node(node, signal.SIGKILL)
    node.finish()
