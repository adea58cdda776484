"""Checks and builds all that it can before a run touches its folder."""

import hashlib
import io
import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial

from fedweave.core.files import write_text
from fedweave.core.settings.run import Settings
from fedweave.datasets.cache import CachedSet
from fedweave.datasets.description import describe_run
from fedweave.datasets.encoding.samples import kinds_of
from fedweave.datasets.encoding.stored import write_encoding
from fedweave.datasets.metadata import DataMetadata
from fedweave.datasets.notes import refuse_doubts
from fedweave.datasets.partitions.merging import merged
from fedweave.datasets.partitions.partition import Partition
from fedweave.datasets.partitions.partition_file import read_partition_file
from fedweave.datasets.partitions.partitioners import client_names
from fedweave.datasets.partitions.run_split import load_split, store_split
from fedweave.datasets.partitions.trainers import trainers_of
from fedweave.errors import UsageError, require_extra
from fedweave.federation.clock.fleet import check_present, make_fleet
from fedweave.federation.clock.profile import Profile
from fedweave.federation.masking import threshold
from fedweave.federation.requests import RunOptions
from fedweave.federation.traffic import Traffic
from fedweave.federation.transports.base import Transport, transport_for
from fedweave.models.digests import input_digests
from fedweave.models.model import Model
from fedweave.models.network import Layout
from fedweave.models.start import keep_init, starting_model
from fedweave.server_app.checks import begun_twin, check_sites_without_training, validate
from fedweave.server_app.console import also_warning
from fedweave.server_app.dealing import deal, subjects_digest, write_holdings
from fedweave.server_app.encoding import Draft, declared_kinds, with_stand_in
from fedweave.server_app.inheritance import (
    Inheritance,
    check_held_out,
    check_start_is_whole,
    inheritance,
)
from fedweave.server_app.private_run import (
    check_private_inputs,
)
from fedweave.server_app.uploads import check_enough_to_mask, is_masked
from fedweave.store.digests import choice_digests, fleet_digest
from fedweave.store.run_folder import RunFolder
from fedweave.strategies.base.server import ServerHalf
from fedweave.strategies.loading import (
    build_client_half,
    build_server_half,
    check_halves_match,
)
from fedweave.training.threads import using_threads

# Until devices have named their classes, the settings are checked on a model with these.
TRIAL_CLASSES = ("first", "second")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """Holds what a run is made of. Its server has data only if the clients are simulated."""

    settings: Settings
    metadata: DataMetadata
    source: CachedSet | None  # the examples as they were read
    data: CachedSet | None  # as the partition indexes them, and not yet encoded
    model: Model
    strategy: ServerHalf
    transport: Transport
    split_of: RunFolder | None  # a stored run on this data, which it is to be paired with
    make_partition: Callable[[], Partition]  # which deals only once
    draft: Draft | None  # of the encoding, if the data needs one
    traffic: Traffic = field(default_factory=Traffic)

    @cached_property
    def folder(self) -> RunFolder:
        return RunFolder(self.settings.out)

    @property
    def scored(self) -> str:
        """Say which models the accuracy is that of."""
        return "personal" if self.strategy.personal else "global"

    @cached_property
    def is_masked(self) -> bool:
        return is_masked(self.settings, self.strategy)

    @property
    def options(self) -> RunOptions:
        return RunOptions(
            seed=self.strategy.seed,
            transfer=self.strategy.transfer,
            coarseness=self.settings.coarseness,
            exact_parts=self.strategy.exact_parts,
            privacy=self.strategy.privacy,
            is_masked=self.is_masked,
            after_training=self.settings.eval.after_training,
            per_class=self.settings.counts_each_class,
            frozen=self.model.frozen,
        )

    @property
    def awaits_agreement(self) -> bool:
        """Whether its encoding, and so its model, is provisional until the clients are asked."""
        return bool(self.draft and self.draft.schema)

    def client_names(self, partition: Partition | None = None) -> list[str]:
        """List the names that the data gives the clients, if it names all."""
        if self.data is None:
            return []
        return client_names(self.data, partition or self.partition, self.settings)

    def describe_data(self) -> list[str]:
        return describe_run(self.source, self.settings) if self.source else []

    @cached_property
    def partition(self) -> Partition:
        return Partition(**read_partition_file(self.folder.partition))

    @cached_property
    def fleet(self) -> list[Profile]:
        """The simulated clients' profiles, as the run has stored them if it has begun."""
        if self.folder.partition.exists():
            return [Profile(**each) for each in self.folder.read_fleet()]
        return make_fleet(self.settings, self.client_names(self.make_partition()))

    @cached_property
    def inputs(self) -> dict[str, str]:
        """The digests of what the run reads outside its folder."""
        return input_digests(self.settings, self.model, self.metadata.digest)

    def digests(self, partition: Partition) -> dict[str, str]:
        """Digest all that decides the run's result and is not a setting."""
        rows = hashlib.sha256(partition.to_json().encode()).hexdigest()
        subjects = subjects_digest(self.source) if self.source else {}
        return self.inputs | subjects | fleet_digest(self.settings.fleet) | {"partition.json": rows}


@using_threads(1)
def make_plan(settings: Settings, split_of: RunFolder | None = None) -> Plan:
    transport = transport_for(settings)
    transport.check()
    if settings.wandb.mode != "disabled":
        require_extra("wandb", "wandb", f"wandb.mode={settings.wandb.mode}")
    if settings.privacy.is_on:
        require_extra("dp_accounting", "privacy", settings.privacy.key)
    client_half = build_client_half(settings.strategy)
    if transport.clients_read_folder:
        source = load_split(settings, split_of)
        data = merged(source, settings)
        metadata = data.metadata
    elif client_half.is_federated:
        source, data, metadata = None, None, DataMetadata.declared(settings.dataset)
    else:
        name = settings.strategy.name
        raise UsageError(f"strategy={name} is not federated, and so runs only in a simulation.")
    partition = cache(partial(deal, settings, source, data, split_of))
    named = replace(metadata, classes=metadata.classes or TRIAL_CLASSES)
    draft = Draft.of(settings, named, kinds_of(data) if data else declared_kinds(settings.dataset))
    if draft and draft.schema and data and not settings.privacy.is_on:
        draft = draft.agreed_exactly(settings, data, partition())
    encoding = draft.provisional() if draft else None
    model = starting_model(with_stand_in(settings, draft), named.with_encoding(encoding))
    metadata = metadata.with_encoding(encoding)
    strategy = build_server_half(settings, Layout.of(model.network))
    check_halves_match(settings.strategy, strategy, client_half)
    return Plan(
        settings, metadata, source, data, model, strategy, transport, split_of, partition, draft
    )


def validate_new_run(
    settings: Settings, split_of: RunFolder | None = None
) -> tuple[Plan, Partition]:
    """Refuse any mistake in the settings while nothing is written."""
    RunFolder(settings.out).check_unused()
    plan = make_plan(settings, split_of)
    check_data(plan)
    partition = plan.make_partition()
    validate(plan)
    check_private_inputs(settings, plan.data, partition)
    trainers, least = trainers_of(partition, settings), threshold(0, settings.clients)
    if settings.fleet:
        if not plan.data:
            raise UsageError(
                "fleet is for simulations. Real devices have their own speeds and links."
            )
        needed = least if plan.is_masked else plan.strategy.least_cohort
        asks_any = type(plan.strategy).wanted is not ServerHalf.wanted  # and not only the drawn
        check_present(settings, plan.fleet, trainers, len(trainers) if asks_any else needed)
    if settings.eval.patience and not (settings.validation or any(map(len, partition.validation))):
        raise UsageError("eval.patience needs validation data. Set validation=0.1.")
    check_sites_without_training(plan, partition)
    if plan.is_masked and plan.data:
        check_enough_to_mask(len(trainers), least)
    if settings.init and plan.data:
        check_held_out(settings, plan.data, partition)
    if not (settings.awaits_devices or plan.awaits_agreement):
        for warning in foresee_inheritance(plan, partition).warnings:
            log.warning("%s", warning)
    return plan, partition


def check_data(plan: Plan) -> None:
    """Refuse a new run on data that is probably misread."""
    if plan.source:
        refuse_doubts(plan.source.notes)


def foresee_inheritance(plan: Plan, partition: Partition) -> Inheritance:
    """Work out what the run takes over from `init`, on a twin of the strategy."""
    if not plan.settings.init:
        return Inheritance()
    twin = begun_twin(plan)
    return inheritance(plan.settings, plan.metadata, partition, plan.client_names(partition), twin)


def create_run(settings: Settings, split_of: RunFolder | None = None) -> Plan:
    with also_warning(logging.StreamHandler(warnings := io.StringIO())):
        plan, partition = validate_new_run(settings, split_of)
    folder = RunFolder.create(settings)
    keep_init(settings)
    if warnings.tell():  # a report shows them beside the result
        folder.warnings.write_text(warnings.getvalue(), "utf-8", errors="backslashreplace")
    _record_partition(plan, partition)
    return plan


def reopen_run(settings: Settings) -> Plan:
    if settings.init:
        check_start_is_whole(settings)
    plan = make_plan(settings)
    if not plan.folder.partition.exists():  # killed in the moment after the folder was made
        _record_partition(plan, plan.make_partition())
    if plan.awaits_agreement and plan.folder.checkpoint.exists():
        raise UsageError(f"{plan.folder.encoding} is missing. Put back a copy.")
    if settings.fleet:
        plan.folder.read_fleet()  # which refuses a damaged one before anything is written
    return plan


def _record_partition(plan: Plan, partition: Partition) -> None:
    _record_inputs(plan, partition)
    if plan.source:
        store_split(plan.folder, plan.source, partition, plan.settings)
    if plan.settings.fleet:
        plan.folder.write_fleet([each._asdict() for each in plan.fleet])
    write_text(plan.folder.partition, partition.to_json())


def _record_inputs(plan: Plan, partition: Partition) -> None:
    folder = plan.folder
    if plan.metadata.encoding and not (plan.awaits_agreement or plan.settings.awaits_devices):
        write_encoding(folder, plan.metadata.encoding)
    now = plan.digests(partition) | choice_digests(plan.settings.deciding())
    # Once a round is committed, the record stands, though a partition file may be gone or edited.
    folder.write_digests(now | folder.read_digests() if folder.checkpoint.exists() else now)


def record_holdings(plan: Plan) -> None:
    """Write the digests, and what each client holds, so that a report needs no data set."""
    _record_inputs(plan, plan.partition)
    write_holdings(plan.folder, plan.metadata, plan.data, plan.partition)
