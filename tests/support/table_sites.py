"""Three clinics' tables, for devices and for a simulation alike."""

import csv
from pathlib import Path

import numpy as np

from fedweave.conf.compose import compose_settings
from fedweave.datasets.encoding.stored import read_encoding
from fedweave.server_app.app import serve
from fedweave.server_app.plan import create_run
from fedweave.store.run_folder import RunFolder
from tests.support.fleet import Fleet

QUICK = ("rounds=2", "train.epochs=1", "train.batch_size=16", "validation=0.2")
RARE = "kuru"  # which two rows of each site have


def clinic(site, rows=60):
    """A site's columns. The second lacks one, and the third has them in another order."""
    random = np.random.default_rng(site)
    age, pain = random.normal(50 + 5 * site, 9, rows).round(1), random.integers(2, size=rows)
    columns = {
        "age": age.tolist(),
        "pain": [RARE] * 2 + [("none", f"kind {site}")[each] for each in pain[2:]],
        "pressure": ["?", *random.normal(130, 15, rows - 1).round(1).tolist()],
        "ill": np.where(age + 10 * pain > 58, "yes", "no").tolist(),
        "cost": (1e6 + 3 * age + random.normal(size=rows)).round(2).tolist(),
        "old": (age > 55).astype(int).tolist(),
        "hurts": pain.tolist(),
    }
    if site == 1:
        del columns["pressure"]
    return dict(reversed(columns.items())) if site == 2 else columns


def write_table(file, columns):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    with Path(file).open("w", newline="") as out:
        csv.writer(out).writerows([columns, *zip(*columns.values(), strict=True)])


def clinics(*targets, rows=60):
    """Three sites' features, with these of the possible targets."""
    others = {"ill", "cost", "old", "hurts"} - set(targets)
    tables = (clinic(site, rows) for site in range(3))
    return [{name: each[name] for name in each if name not in others} for each in tables]


def fleet_of(tables, label, before=lambda *_: False):
    """Give each table to a device, and put them all into pooled/ for a simulation."""
    for site, columns in enumerate(tables):
        write_table(f"sites/site{site}/rows.csv", columns)
        write_table(f"pooled/site{site}.csv", columns)
    fleet = Fleet(Path("sites"), before)
    own = {"dataset.name": "table", "dataset.path": "data/rows.csv", "dataset.label_column": label}
    for config in fleet.configs:
        config |= own | {"policy.share_scores": True}
    return fleet


def on_devices(fleet, *overrides, out="run"):
    settings = compose_settings(["dataset=devices", *QUICK, *overrides, f"out={out}"])
    serve(fleet, create_run(settings).folder)
    return Path(out)


def simulated(label):
    own = ("dataset=table", "dataset.path=pooled", f"dataset.label_column={label}")
    return (*own, *QUICK, "device=cpu", "eval.per_class=false")


def encoding_of(folder):
    return read_encoding(RunFolder(folder))
