"""`python -m fedweave.deployment.superexec PORT` starts the tasks of the SuperNode at PORT.

Flower's own SuperExec would run the code that the server sends, and import torch again for each
message. This one imports it once and forks, and runs nothing but the installed ClientApp.
"""

import multiprocessing
import runpy
import sys
from unittest.mock import patch

from fedweave.engines.programs import LOOPBACK
from fedweave.startup import importing_torch

with importing_torch():
    import flwr.supernode.cli  # noqa: F401
    import numpy as np
    import torch
    from flwr.supercore.constant import ExecutorType, TaskType
    from flwr.supercore.superexec.executor import ExecutionSpec, LaunchResult, SubprocessExecutor
    from flwr.supercore.superexec.run_superexec import run_superexec

    import fedweave.client_app.app  # noqa: F401


def launch(_: SubprocessExecutor, task: ExecutionSpec) -> LaunchResult:
    if task.task_type != TaskType.CLIENT_APP:
        return LaunchResult.failed("A device runs nothing but its own ClientApp.")
    multiprocessing.Process(target=run_client_app, args=(task,)).start()
    return LaunchResult.accepted()


def run_client_app(task: ExecutionSpec) -> None:
    np.random.seed()  # or every fork would draw the same numbers
    torch.default_generator.seed()
    address = task.runtime_api_address
    sys.argv[1:] = ["--insecure", f"--runtime-api-address={address}", f"--token={task.token}"]
    runpy.run_module("fedweave.deployment.pinned", run_name="__main__")


if __name__ == "__main__":
    # macOS's system libraries do not survive a fork.
    multiprocessing.set_start_method("fork" if sys.platform == "linux" else "spawn")
    with patch.object(SubprocessExecutor, "launch", launch):
        run_superexec(
            f"{LOOPBACK}:{sys.argv[1]}", insecure=True, executor_type=ExecutorType.SUBPROCESS
        )
