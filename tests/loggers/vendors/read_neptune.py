from pathlib import Path

from answer import answer, new_run
from neptune.cli.path_option import get_neptune_path
from neptune.cli.sync import SyncRunner
from neptune.internal.backends.neptune_backend_mock import NeptuneBackendMock
from neptune.internal.operation import LogFloats


class Backend(NeptuneBackendMock):
    """The vendor's mock checks types and paths, but keeps no steps."""

    def __init__(self):
        super().__init__()
        self.operations = []
        self.errors = []

    def execute_operations(self, container_id, container_type, operations, operation_storage):
        count, errors = super().execute_operations(container_id, container_type, operations, operation_storage)
        self.operations += operations
        self.errors += errors
        return count, errors


def read(folder):
    backend = Backend()
    base = get_neptune_path(None, None, Path(folder))
    SyncRunner.sync_all_offline(backend=backend, base_path=base, project_name="team/project")
    assert not backend.errors, backend.errors
    run = new_run()
    assigned = {}
    for operation in backend.operations:
        path = "/".join(operation.path)
        if isinstance(operation, LogFloats):
            run["series"][path] += [[point.step, point.value] for point in operation.values]
        else:
            assigned[path] = operation.value
    run["status"] = assigned.pop("lockstep/status")
    assert assigned.pop("sys/failed") == (run["status"] == "failed")
    return run | {"parameters": {path.removeprefix("parameters/"): value for path, value in assigned.items()}}


answer(read)
