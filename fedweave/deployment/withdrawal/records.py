"""Deletes a device's name, scores and sizes from a run's metrics, summary and logs."""

import json
import re
from typing import Any

from fedweave.core.files import write_text
from fedweave.federation.exchanges.scores import SCORED_IMAGES
from fedweave.federation.score_sheet import NOT_FINITE
from fedweave.store.outcomes import OUTCOMES_FILE, Outcomes
from fedweave.store.participants import WITHDRAWN, was_scored
from fedweave.store.run_folder import RoundRecord, RunFolder

REASON = "it was withdrawn"  # in place of what the device gave as the cause of a failure


def purge_records(run: RunFolder, into: RunFolder, client: int) -> None:
    """Write the run's small files into `into`, without what they say of this client."""
    summary = run.read_summary() if run.summary.exists() else {}
    is_tested = any(summary.get("client_images", {}).get("test", [])[client : client + 1])
    if rounds := sum(1 for _ in run.read_metrics()):
        stored = map(json.loads, run.metrics.read_bytes().splitlines()[:rounds])
        lines = (json.dumps(_purged_record(each, client, is_tested)) + "\n" for each in stored)
        write_text(into.metrics, "".join(lines))
    if (mixing := run.read_mixing()) is not None and client < len(mixing):
        mixing[:, client] = mixing[client] = 0
        mixing[client, client] = 1
        into.write_mixing(mixing)
    if (file := run.path / OUTCOMES_FILE).exists():
        outcomes = Outcomes.read(file)
        outcomes.devices.pop(str(client), None)
        outcomes.write(into.path / OUTCOMES_FILE)
    names_it = _pattern_for(client, dict(enumerate(summary.get("client_names", ()))).get(client))
    if run.warnings.exists():
        said = run.warnings.read_text("utf-8", "replace").splitlines(keepends=True)
        write_text(into.warnings, "".join(each for each in said if not names_it.search(each)))
    if run.flower_log.exists():  # any line may tell of the device, even without naming it
        write_text(into.flower_log, "The earlier output was deleted when a device was withdrawn.\n")
    if summary:
        if names_it.search(summary.get("error", "")):
            summary["error"] = f"It stopped over device {client}, which was withdrawn."
        if "checksums" in summary and not run.changed_results():  # or damage would be hidden
            summary["checksums"] = into.checksums()
        into.write_summary(_purged_summary(summary, client))


def _purged_record(record: RoundRecord, client: int, is_tested: bool) -> RoundRecord:
    before = json.dumps(record)
    for key, values in record.items():
        if key.startswith("client_") and client < len(values):
            values[client] = 0 if key == SCORED_IMAGES else None
    is_pooled = was_scored(record, client) and client not in record.get("scores_withheld", ())
    if json.dumps(record) != before or (is_tested and is_pooled):
        record[WITHDRAWN] = sorted({*record.get(WITHDRAWN, ()), client})
    for key in ("failures", "unscored"):
        _hide_reason(record.get(key, {}), client)
    return record


def _purged_summary(summary: dict[str, Any], client: int) -> dict[str, Any]:
    if client < len(names := summary.get("client_names", [])):
        names[client] = str(client)
    for sizes in summary.get("client_images", {}).values():
        if client < len(sizes):
            sizes[client] = 0
    for key, scores in summary.items():
        if key.startswith("client_baseline_") and client < len(scores or ()):
            scores[client] = None
    _hide_reason(summary.get("unscored_reasons", {}), client)
    return summary


def _hide_reason(reasons: dict[str, str], client: int) -> None:
    if NOT_FINITE not in reasons.get(str(client), NOT_FINITE):  # which the selection goes by
        reasons[str(client)] = REASON


def _pattern_for(client: int, name: str | None) -> re.Pattern[str]:
    """Match a message that is about this device, alone or in a list, or has its name."""
    label = rf"|\b{client} \({re.escape(name)}\)" if name else ""
    others = r"\[?(\d+( \([^()]*\))?, )*"
    return re.compile(rf"\b(client|device)s? {others}{client}\b{label}", re.IGNORECASE)
