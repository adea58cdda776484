"""Makes up three clinics' rows and windows, and trains on them under each task."""

from pathlib import Path

import numpy as np
import pandas as pd

from tests.support.runs import run

SITES = ("east", "north", "west")
FEATURES = ["age", "weight", "pain", "ward", "seen"]
TARGETS = {"classes": ["ill"], "labels": ["cough", "fever"], "regression": ["cost", "dose"]}
QUICK = (
    "rounds=3",
    "train.epochs=3",
    "train.optimizer=adamw",
    "train.lr=0.01",
    "device=cpu",
    "eval.every=3",
)


def patients(count=240, seed=0):
    random = np.random.default_rng(seed)
    age, weight = random.integers(20, 90, count), random.normal(75, 12, count).round(1)
    pain = random.choice(["Dull ache", "sharp", "Größer²"], count)
    days = pd.to_timedelta(random.integers(0, 700, count), "D")
    risk = (age - 55) / 20 + 1.5 * (pain == "sharp") - 0.5
    noisy = risk + random.normal(0, 0.4, count)
    return pd.DataFrame(
        {
            "patient_id": [f"P{seed}-{n:03}" for n in range(count)],
            "clinic": np.resize(SITES, count),
            "age": age,
            "weight": np.where(random.random(count) < 0.1, np.nan, weight),
            "pain": pain,
            "ward": random.choice(["007", "012", "230"], count),
            "seen": (pd.Timestamp("2023-01-01") + days).strftime("%d/%m/%Y"),
            "ill": np.where(noisy > 0, "yes", "no"),
            "cough": (noisy > 0.3).astype(int),
            "fever": (weight + random.normal(0, 4, count) > 78).astype(int),
            "cost": (1e6 + 5e4 * noisy).round(2),
            "dose": (-1e-3 * weight + random.normal(0, 2e-3, count)).round(6),
            "split": np.where(np.arange(count) % 4, "train", "test"),
        }
    )


def table_for(task, count=240, seed=0):
    return patients(count, seed)[["patient_id", "clinic", *FEATURES, *TARGETS[task], "split"]]


def train_on_table(folder, task, *words):
    table_for(task).to_csv(file := Path(folder, "patients.csv"), index=False)
    targets = f"dataset.label_column=[{','.join(TARGETS[task])}]"
    data = ("dataset=table", f"dataset.path={file}", targets, "dataset.client_column=clinic")
    return run(Path(folder, "run"), *words, base=(*data, "dataset.split_column=split", *QUICK))


def windows(count=90, seed=0):
    """Return two channels in unlike units, of which the first swings further in a `run`."""
    random = np.random.default_rng(seed)
    is_running = np.arange(count) % 2
    signals = random.normal(size=(count, 2, 32))
    signals[:, 0] *= 1 + 3 * is_running[:, None]
    return (signals * [[0.01], [50]] + [[0], [1000]]).astype(np.float32), np.where(
        is_running, "run", "walk"
    )


def train_on_signals(folder, *words):
    (x, y), (x_test, y_test) = windows(), windows(30, seed=1)
    np.savez(file := Path(folder, "moves.npz"), x_train=x, y_train=y, x_test=x_test, y_test=y_test)
    data = ("dataset=npz", f"dataset.path={file}", "dataset.kind=signal", "partition=iid")
    return run(Path(folder, "run"), *words, base=(*data, "clients=2", *QUICK))
