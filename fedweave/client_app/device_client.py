"""Answers one request on a real device, within its policy and its privacy account."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from flwr.app import Message

from fedweave.client_app.policy import PolicyError, check_masks
from fedweave.client_app.promotion import has_ended
from fedweave.client_app.runtime import ClientRuntime, StoredClient
from fedweave.client_app.state import StateStore
from fedweave.core.tensors import Bundle
from fedweave.datasets.cache import CachedSet
from fedweave.datasets.encoding.questions import Magnitudes
from fedweave.datasets.encoding.samples import kinds_of, sample_of, schema_of
from fedweave.errors import RefusalError
from fedweave.federation.device_account import DeviceAccount
from fedweave.federation.exchanges.agreement import Answered, with_noise
from fedweave.federation.replies import Introduction, Reply, Saved, Trained
from fedweave.federation.requests import Agree, ClientRequest, Evaluate, Handshake, SaveModel, Train
from fedweave.federation.scored import Scored
from fedweave.store.device_folder import DeviceConfig
from fedweave.store.service import Service
from fedweave.training.mechanisms import Release

NOT_SCORED = "it is in no score, since the run has no masks and its [policy] has no share_scores"


@dataclass
class Conduct:
    """Holds what happened while a request was answered."""

    is_noised: bool = False
    notices: list[str] = field(default_factory=list)  # for the server's log


class DeviceClient(StoredClient):
    """Carries on when the device has lost files, and tells the server so in a notice."""

    is_device = True

    def __init__(
        self,
        runtime: ClientRuntime,
        config: DeviceConfig,
        account: DeviceAccount,
        conduct: Conduct,
        raw: Callable[[], CachedSet],
    ) -> None:
        super().__init__(runtime, config.client)
        self._policy, self._account, self._conduct = config.policy, account, conduct
        self._raw, self._min_subjects = raw, config.dataset.min_subjects
        self.shares_scores = config.policy.share_scores

    @property
    def _is_masked(self) -> bool:
        """Whether this very reply goes into a masked sum, whatever the run says of itself."""
        return self.least_survivors > 1

    def answer(self, request: ClientRequest, message: Message) -> Reply:
        return (
            self.agree(request) if isinstance(request, Agree) else super().answer(request, message)
        )

    def agree(self, request: Agree) -> Answered:
        """Answer a question about its training rows, with its own noise if records are hidden."""
        check_masks(self._policy, self._is_masked)
        data, question = self._raw(), request.question
        if not request.of.suits(schema_of(data.metadata, kinds_of(data))):
            # Taken for several targets, its classes would be summed one row at a time.
            raise RefusalError(
                "it is asked about columns, channels or targets that it does not have"
            )
        assert data.train.held_out is not None
        rows = np.flatnonzero(~data.train.held_out)
        sample = sample_of(data, rows, request.of, self._min_subjects)
        if not request.run.privacy.per_record:
            return Answered(len(rows), question.contribute(sample))
        if not (isinstance(question, Magnitudes) and question.unit == "record"):
            raise RefusalError("it is asked for exact sums, in a run that hides its records")
        self.spend(Release(question.noise))
        return Answered(len(rows), with_noise(question.contribute(sample), question.deviation))

    def introduce(self, request: Handshake) -> Introduction:
        if request.run.own_start and not self.own_start_file(request):
            self._conduct.notices.append("it has no model of the earlier run to start from")
        if not (self.shares_scores or request.run.is_masked):
            self._conduct.notices.append(NOT_SCORED)
        return super().introduce(request)

    def train(self, request: Train, received: Bundle) -> Trained:
        check_masks(self._policy, self._is_masked)
        return super().train(request, received)

    def spend(self, release: Release) -> None:
        self._account.spend(release, self._policy.max_epsilon)
        self._conduct.is_noised = True

    def evaluate(self, request: Evaluate, received: Bundle) -> Scored:
        check_masks(self._policy, self._is_masked)
        if self._is_masked and request.own_scores and not self.shares_scores:
            # The total, less what the others tell of themselves, would be its own score.
            raise PolicyError("share_scores", "refuses a sum whose other sites tell their scores")
        return super().evaluate(request, received)

    def load_state(self, current: int, inherited: int) -> Bundle:
        if not self.store.has(current):
            current = 0
            self._conduct.notices.append("it has lost its state, and starts afresh")
        earlier = self.runtime.earlier
        before = earlier and StateStore(earlier.client_state(self.client), durable=False)
        if before and not (current or before.has(inherited)):
            inherited = 0
            self._conduct.notices.append("it has no state of the earlier run to go on from")
        return super().load_state(current, inherited)

    def save_model(self, request: SaveModel, received: Bundle) -> Saved:
        """Save the model, and never over one that is in service or that a rollback needs."""
        run = self.runtime.folder.path
        with (service := Service(run.parent)).locked():
            if has_ended(service, run.name, request.server_round):
                return Saved(has_best=True)
            service.set_aside(run.name)
            return super().save_model(request, received)
