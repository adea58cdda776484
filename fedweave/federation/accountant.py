"""The privacy that a run has spent. A round that a resume plays again counts twice."""

import json
from collections import Counter
from typing import Any, Self

from fedweave.errors import UsageError
from fedweave.files import write_text
from fedweave.run_folder import RunFolder
from fedweave.settings.protection import PrivacySettings
from fedweave.settings.run import Settings
from fedweave.storage import FORMAT, check_format


class PrivacyAccountant:
    def __init__(self, folder: RunFolder, privacy: PrivacySettings) -> None:
        from dp_accounting.rdp import RdpAccountant

        self._path, self._privacy = folder.privacy, privacy
        self._accountant = RdpAccountant()
        self._releases = self._read()  # how many at each sampling rate
        for rate, count in self._releases.items():
            self._account(rate, count)

    @classmethod
    def of(cls, settings: Settings) -> Self | None:
        """None unless the run is private."""
        privacy = settings.privacy
        return cls(RunFolder(settings.out), privacy) if privacy.noise_multiplier else None

    @property
    def releases(self) -> int:
        return self._releases.total()

    @property
    def epsilon(self) -> float:
        return float(self._accountant.get_epsilon(self._privacy.delta))

    def spend(self, rate: float) -> None:
        """To be called before the noisy average exists, so that no kill can hide one."""
        self._releases[rate] += 1
        content = {"format": FORMAT, "releases": list(self._releases.items())}
        write_text(self._path, json.dumps(content) + "\n")
        self._account(rate, 1)

    def summary(self) -> dict[str, Any]:
        return {"epsilon": self.epsilon, "delta": self._privacy.delta, "releases": self.releases}

    def _account(self, rate: float, count: int) -> None:
        from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent

        noise = GaussianDpEvent(self._privacy.noise_multiplier)
        self._accountant.compose(PoissonSampledDpEvent(rate, noise), count)

    def _read(self) -> Counter[float]:
        if not self._path.exists():
            return Counter()
        try:
            content = json.loads(self._path.read_bytes())
            check_format(content["format"], self._path)
            return Counter({float(rate): int(count) for rate, count in content["releases"]})
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(f"{self._path} is damaged, so the privacy spent is lost.") from error
