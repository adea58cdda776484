"""The text of a kit's scripts, units and node configs."""

from fedweave.storage import FORMAT

START_SCRIPT = """\
#!/bin/sh
# Runs until it is stopped. `fedweave` must be on the PATH.
cd "$(dirname "$0")" && exec fedweave deploy start .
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


def node_config(client: int, address: str) -> str:
    return f"""\
format = {FORMAT}
partition-id = {client}
superlink = "{address}"
# name = "north"  # of this site, for the server's summary

device = "auto"  # or cpu, cuda, mps
threads = 1
allow = ""       # import paths of your own client halves and networks, separated by spaces

# This device's own images. A relative path starts from this folder.
[dataset]
name = "folder"  # or npz
path = "data"
"""
