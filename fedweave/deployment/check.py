"""Checks that a device's data, key, policy, connection and versions are in order."""

import time
from collections.abc import Callable
from functools import cached_property
from importlib.metadata import version
from typing import Any
from urllib.parse import urlencode

import httpx

from fedweave import __version__
from fedweave.client_app.strategy_names import check_names
from fedweave.core.settings.inputs import DEVICE_CHANNELS, DatasetSettings
from fedweave.datasets.description import MOST_NAMES, log_warnings
from fedweave.datasets.device_data import describe_data
from fedweave.datasets.names import some_of
from fedweave.datasets.notes import refuse_doubts
from fedweave.deployment.credentials import fingerprint, read_public_key
from fedweave.deployment.gateway import ABOUT
from fedweave.deployment.pieces import LARGEST_BYTES, SMALLEST_BYTES, proxy_refuses
from fedweave.deployment.route import Route
from fedweave.deployment.templates import USUAL_POLICY
from fedweave.errors import UsageError
from fedweave.federation.device_account import DeviceAccount
from fedweave.federation.version import Release, version_mismatch
from fedweave.store.device_folder import DeviceFolder
from fedweave.training.accelerators import resolve_device, why_cuda_is_unusable

TIMEOUT_SECONDS = 10
TRIAL_SECONDS = 1  # no larger upload is tried after one that took longer
WRAPPING_BYTES = 256  # around a piece
# Flower refuses a signature that is further ahead of the server's clock, or further behind.
SECONDS_AHEAD, SECONDS_BEHIND = 5, 300


class DeviceCheck:
    """Runs the checks. Each says what it found, or raises what is wrong."""

    def __init__(self, folder: DeviceFolder) -> None:
        self._folder, self._config = folder, folder.read_config()

    def run(self) -> bool:
        passed = True
        checks: list[Callable[[], str]] = [self.data, self.processor, self.key]
        if self._config.policy != USUAL_POLICY:
            checks.append(self.policy)
        checks.append(self.connection)
        for check in checks:
            try:
                verdict, finding = "ok", check()
                checks += [self.versions, self.clock] if check == self.connection else []
                checks += [self.uploads] if check == self.versions else []
            except UsageError as problem:
                verdict, finding, passed = "FAILED", str(problem), False
            print(f"{check.__name__:12}{verdict:8}{finding}", flush=True)
        return passed

    def data(self) -> str:
        own = self._config.data(
            self._folder, DatasetSettings(name="devices", channels=DEVICE_CHANNELS)
        )
        data = describe_data(own)[1]
        refuse_doubts(data.notes)
        log_warnings(data)
        skipped = f"; {len(data.skipped)} skipped, as {data.skipped[0]}" if data.skipped else ""
        counts = f"{len(data.train)} training and {len(data.test)} test {data.inputs.noun}"
        found = f"{counts} of {some_of(data.classes, MOST_NAMES)}{skipped}"
        return "\n".join([found, *(note.text for note in data.notes if not note.is_warning)])

    def processor(self) -> str:
        device = resolve_device(self._config.device)
        unused = why_cuda_is_unusable() if self._config.device == "auto" else None
        return f"{device}, with torch {version('torch')}" + (f", since {unused}" if unused else "")

    def key(self) -> str:
        read_public_key(self._folder.key)
        if self._folder.key.stat().st_mode & 0o077:
            raise UsageError(f"Others can read {self._folder.key}. Run chmod 600 on it.")
        return f"of device {self._config.client}, for its owner only"

    def policy(self) -> str:
        policy = self._config.policy
        check_names(policy)
        listed = "any strategy" if policy.strategies is None else ", ".join(policy.strategies)
        terms = [
            f"{policy.uploads} uploads",
            listed or "no strategy",
            f"its scores and class names are {'shared' if policy.share_scores else 'kept'}",
        ]
        if policy.max_epsilon:
            spent = DeviceAccount(self._folder.account).epsilon
            terms.append(f"ε {spent:.3g} of {policy.max_epsilon:g} is spent")
        return "; ".join(terms)

    def connection(self) -> str:
        claim = self._config.client
        if (bound := self._about.get("device", claim)) != claim:
            raise UsageError(f"The key is that of device {bound}, and partition-id is {claim}.")
        return f"{self._route} is trusted, and admits this key"

    def versions(self) -> str:
        if problem := version_mismatch(device=Release.here(), server=Release.of(self._about)):
            raise UsageError(f"{problem[0].upper()}{problem[1:]}.")
        ours, theirs = version("flwr"), self._about["flwr"]
        if ours.split(".")[:2] != theirs.split(".")[:2]:
            raise UsageError(f"flwr is {ours} here, and {theirs} on the server.")
        return f"fedweave {__version__}, flwr {ours}"

    def clock(self) -> str:
        ahead = self._about["ahead"]
        if not -SECONDS_BEHIND < ahead < SECONDS_AHEAD:
            raise UsageError(f"It is {ahead:+.0f} s from the server's, which will refuse its key.")
        return f"{ahead:+.1f} s from the server's"

    def uploads(self) -> str:
        """Try ever larger uploads, to find the link's speed and a proxy's limit on a body."""
        size, found = SMALLEST_BYTES, ""
        with self._route.connect() as client:
            while True:
                started = time.perf_counter()
                try:
                    body = bytes(size + WRAPPING_BYTES)
                    client.post(self._url, content=body).raise_for_status()
                except httpx.HTTPError as error:
                    return _found_limit(found, size, error)
                seconds = time.perf_counter() - started
                found = f"{size / 1e3:,.0f} kB went at {8e-6 * size / seconds:,.1f} Mbit/s"
                if seconds > TRIAL_SECONDS or size == LARGEST_BYTES:
                    return found
                size = min(4 * size, LARGEST_BYTES)

    @cached_property
    def _route(self) -> Route:
        return Route(self._folder)

    @property
    def _url(self) -> str:
        key = urlencode({"key": fingerprint(read_public_key(self._folder.key))})
        return f"https://{self._route.address}{ABOUT}?{key}"

    @cached_property
    def _about(self) -> dict[str, Any]:
        route = self._route
        try:
            with route.connect() as client:
                answer = client.get(self._url, timeout=TIMEOUT_SECONDS)
            if answer.status_code == httpx.codes.FORBIDDEN:
                raise UsageError(f"{route} does not admit this key. Was it revoked?")
            about = dict(answer.raise_for_status().json())
            return about | {"ahead": time.time() - about["time"]}
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, KeyError) as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                authority = self._folder.authority
                raise UsageError(f"{authority} does not vouch for {route}: {error}") from error
            raise UsageError(f"No fedweave server answers at {route}: {_line(error)}") from error


def _found_limit(passed: str, size: int, error: httpx.HTTPError) -> str:
    """Say what an upload that failed means: smaller pieces if some have passed, or no run."""
    status = error.response.status_code if isinstance(error, httpx.HTTPStatusError) else None
    is_limit = status == httpx.codes.REQUEST_ENTITY_TOO_LARGE
    failure = f"an upload of {size / 1e3:,.0f} kB failed: {_line(error)}"
    if not passed:
        problem = proxy_refuses(size) if is_limit else failure
        raise UsageError(f"{problem[0].upper()}{problem[1:]}.")
    cause = f"a proxy refuses {size / 1e3:,.0f} kB as too large" if is_limit else failure
    return f"{passed}, but {cause}. The device will send smaller pieces"


def _line(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__
