"""Agrees on the encoding once the run has its folder: on devices, or under a privacy account."""

import math
from collections.abc import Callable
from itertools import count

from flwr.serverapp import Grid

from fedweave.datasets.encoding.agreement import agree, agree_privately
from fedweave.datasets.encoding.questions import Magnitudes, Question, Schema, Sums
from fedweave.datasets.encoding.stored import write_encoding
from fedweave.datasets.partitions.trainers import trainers_of
from fedweave.federation.exchanges.agreement import Agreement, with_noise
from fedweave.federation.requests import Agree
from fedweave.federation.state import RunState
from fedweave.federation.transports.base import Pending
from fedweave.federation.transports.masks import MaskedSums
from fedweave.server_app.accountant import PrivacyAccountant
from fedweave.server_app.encoding import asking_simulated
from fedweave.server_app.plan import Plan
from fedweave.server_app.uploads import check_enough_to_mask
from fedweave.training.tasks import task_of

Ask = Callable[[Question, Callable[[], None]], tuple[Sums, int]]
"""Returns the sum of the answers and their number. It calls the function before each asking."""


def agree_on_encoding(grid: Grid, plan: Plan) -> None:
    """Ask the clients for what the plan's encoding leaves open, and store the result."""
    assert plan.draft
    schema, privacy = plan.draft.schema, plan.settings.privacy
    ask = _simulated(plan, schema) if plan.data else _on_devices(grid, plan, schema)
    if accountant := PrivacyAccountant.of(plan.settings):

        def ask_privately(question: Magnitudes) -> tuple[Sums, float]:
            sums, clients = ask(question, lambda: accountant.spend_on_encoding(question.noise))
            if privacy.per_client:
                return with_noise(sums, question.deviation), question.deviation
            return sums, question.deviation * math.sqrt(clients)

        agreed = agree_privately(schema, ask_privately, accountant.encoding_noise(), privacy.unit)
    else:
        agreed = agree(schema, lambda question: ask(question, lambda: None)[0])
    write_encoding(plan.folder, plan.draft.completed(agreed))


def _simulated(plan: Plan, schema: Schema) -> Ask:
    assert plan.data
    exactly = asking_simulated(plan.settings, schema, plan.data, plan.partition)
    clients = len(trainers_of(plan.partition, plan.settings))

    def ask(question: Question, spend: Callable[[], None]) -> tuple[Sums, int]:
        spend()
        sums = exactly(question)
        if isinstance(question, Magnitudes) and question.unit == "record":
            sums = with_noise(sums, question.deviation * math.sqrt(clients))  # that of them all
        return sums, clients

    return ask


def _on_devices(grid: Grid, plan: Plan, schema: Schema) -> Ask:
    """Meet the devices, which build the plan's provisional model and never train it."""
    run, transport, steps = (
        RunState(plan.strategy, plan.options, task=task_of(plan.model.data)),
        plan.transport,
        count(),
    )
    run.registry.is_masked, run.traffic = plan.is_masked, plan.traffic
    transport.connect(grid, run, plan.model)
    run.begin(plan.model.initial)
    masks = MaskedSums(transport, run, plan.settings.train) if plan.is_masked else None
    if masks:
        check_enough_to_mask(len(run.candidates()), masks.least_cohort())

    def ask(question: Question, spend: Callable[[], None]) -> tuple[Sums, int]:
        transport.refresh()
        request = Agree(run=run.options, step=next(steps), of=schema, question=question)
        exchange = Agreement(run, request, spend)
        return (masks.submit(exchange) if masks else Pending(transport, exchange)).result()

    return ask
