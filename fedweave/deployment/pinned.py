"""Flower's `flwr-clientapp`, held to the ClientApp that is installed on this device.

Flower would unpack and run the bundle that comes with a run, which is any code that the server
likes. Its own remedy needs bundles signed through Flower's hub.
"""

import importlib
import sys
from pathlib import Path
from unittest.mock import patch

from fedweave.startup import importing_torch

if __name__ == "__main__":
    with importing_torch():
        from flwr.supernode.cli import flwr_clientapp

        from fedweave.client_app.app import app
    sys.path.append(str(Path.cwd()))  # for the owner's own modules, where `allow` names them
    # `patch.multiple` raises if a later Flower has renamed these.
    with patch.multiple(
        importlib.import_module("flwr.supernode.runtime.run_clientapp"),
        install_from_fab=lambda *_, **__: None,
        get_load_client_app_fn=lambda **_: lambda *_: app,
    ):
        flwr_clientapp()
