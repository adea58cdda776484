"""Holds the text of a kit's scripts, units and node configs."""

import json

import tomli_w

from fedweave.store.device_folder import Policy
from fedweave.store.formats import DEVICE

USUAL_POLICY = Policy(share_scores=True)
POLICY_NOTES = {
    "uploads": '"any", or "masked" to refuse a run in which the server sees this site\'s update',
    "max_epsilon": "the most that all runs together may spend of a record's privacy",
    "strategies": "the only ones that may run here",
    "share_scores": "whether the server learns this site's own scores and class names",
}
POLICY_EXAMPLES = {"max_epsilon": 3.0, "strategies": ["fedavg", "closed_form"]}

IMAGE_LINES = """\
name = "folder"  # or "npz", or "table" with a label_column
path = "data"
# kind = "signal"  # for an npz file of count x channels x length
"""

START_SCRIPT = """\
#!/bin/sh
# Runs until it is stopped. `fedweave` must be on the PATH.
cd "$(dirname "$0")" && exec fedweave deploy start .
"""

INSTALL_SCRIPT = """\
#!/bin/sh
# Installs fedweave for a CPU, x86 or Arm, without the gigabytes of CUDA that pip's torch brings.
# Usage: ./install.sh CLONE_OR_WHEEL [FOLDER]
set -eu
source=${1:?give the path of a clone of fedweave, or of its wheel}
folder=${2:-$HOME/fedweave-venv}
conda=$(command -v micromamba || command -v mamba || command -v conda) || {
  echo "This needs micromamba, mamba or conda on the PATH." >&2
  exit 1
}
"$conda" create --yes --prefix "$folder" --override-channels --channel conda-forge \\
  python=3.12 pip pytorch-cpu torchvision nomkl
"$folder/bin/python" -m pip install --no-cache-dir "$source"
echo "Installed. Put $folder/bin on the PATH."
"""


def unit(role: str, folder: str) -> str:
    return f"""\
[Unit]
Description=fedweave {role}
Wants=network-online.target
After=network-online.target time-sync.target

[Service]
User=fedweave
Environment=PATH=/opt/fedweave/venv/bin:/usr/bin:/bin
# NoNewPrivileges would keep CUDA from loading NVIDIA's modules. Without a GPU, these do nothing.
ExecStartPre=-+/usr/bin/nvidia-smi --list-gpus
ExecStartPre=-+/usr/bin/nvidia-modprobe --unified-memory --create-nvidia-device-file=0
ExecStart=/opt/fedweave/{folder}/start.sh
SuccessExitStatus=130
Restart=always
RestartSec=10
NoNewPrivileges=true
ProtectSystem=full

[Install]
WantedBy=multi-user.target
"""


def node_config(
    client: int, address: str, policy: Policy = USUAL_POLICY, label_column: str | None = None
) -> str:
    return f"""\
format = {DEVICE.version}
partition-id = {client}
superlink = "{address}"
# name = "north"  # of this site, for the server's logs, status and reports

device = "auto"  # or cpu, cuda, mps
threads = 1
# hours = "22:00-06:00"  # by this machine's clock; at other times the device is absent
allow = ""       # import paths of your own client halves and networks, separated by spaces

# What this site lets a run have.
[policy]
{_policy_lines(policy)}

# This device's own data. A relative path starts from this folder.
[dataset]
{_table_lines(label_column) if label_column else IMAGE_LINES}"""


def _table_lines(label_column: str) -> str:
    return f"""\
name = "table"
path = "data"  # a CSV or Parquet file, or a folder of them
{tomli_w.dumps({"label_column": label_column})}\
# group_column = "patient"  # whose rows stay in one split
"""


def _policy_lines(policy: Policy) -> str:
    def line(key: str, value: object) -> str:
        if value is None:
            return f"# {line(key, POLICY_EXAMPLES[key])}"
        return f"{key} = {json.dumps(value, ensure_ascii=False)}  # {POLICY_NOTES[key]}"

    return "\n".join(line(key, value) for key, value in policy)
