"""Masks a client's replies, and answers the other steps of a masked sum."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from flwr.app import Message

from fedweave.client_app.state import storing
from fedweave.errors import RefusalError
from fedweave.federation import protocol
from fedweave.federation.exchanges.agreement import Answered
from fedweave.federation.mask_messages import (
    HANDSHAKE_SLOT,
    WORDS,
    Declined,
    Masked,
    MaskOrder,
    StepReply,
    agreement_slot,
    ask_in,
    context_of,
    digest_of,
    scores_slot,
    tensors_in,
    training_slot,
)
from fedweave.federation.masking import (
    Ask,
    AskKeys,
    FolderVault,
    Identity,
    MaskingClient,
    Roster,
    Slot,
)
from fedweave.federation.masking.client import RefusedError
from fedweave.federation.protocol import BadReplyError
from fedweave.federation.replies import Introduction, Reply, Trained
from fedweave.federation.requests import Agree, ClientRequest, Evaluate, Handshake, MaskStep, Train
from fedweave.federation.scored import Scored
from fedweave.federation.state import LARGEST_LOSS
from fedweave.strategies.replies import Responder


@dataclass(frozen=True)
class Masker:
    """Stands between a client's responder and the server, for one run."""

    identity: Callable[[Roster | None], Identity]  # given the roster that the server offers, if any
    run: str
    vault: FolderVault
    recipe: Callable[[], str] = str  # what the client was told of the run outside its requests
    is_simulated: bool = False

    def answer(
        self, request: ClientRequest, message: Message, responder: Callable[[], Responder]
    ) -> Reply:
        """Answer any request. The responder, which needs the data, is made only if it is needed."""
        if isinstance(request, MaskStep):
            return self._step(ask_in(message))
        if order := MaskOrder.of(message):
            return self._upload(order, request, message, responder())
        if (
            request.run.is_masked
            and isinstance(request, Train | Evaluate | Agree)
            and not self.is_simulated
        ):
            raise RefusalError("it is asked for a reply without masks, in a run that has them")
        reply = responder().answer(request, message)
        if request.run.is_masked and isinstance(reply, Introduction):
            return reply.in_clear()  # its statistics are summed later
        return reply

    def _step(self, ask: Ask) -> Reply:
        try:
            with storing():
                identity = self.identity(ask.roster if isinstance(ask, AskKeys) else None)
                return StepReply(MaskingClient(identity, self.run, self.vault).answer(ask))
        except RefusedError as error:
            return Declined(error.reason)

    def _upload(
        self, order: MaskOrder, request: ClientRequest, message: Message, responder: Responder
    ) -> Reply:
        identity, quantizer, ring = self.identity(None), order.quantizer, order.ring
        slot = _slot_of(request, order.ask.slot, responder.half.follow_ups)
        if not self.is_simulated and isinstance(request, Train):
            # By moving the limit, a server could search for the loss.
            quantizer = quantizer.model_copy(update={"largest_loss": LARGEST_LOSS})
        if ring and not (isinstance(request, Train) and request.run.is_compressed):
            raise RefusalError("it is asked to compress a sum that must be exact")
        if ring and request.run.privacy.per_record and responder.half.noises_sums:
            raise RefusalError("it is asked to round sums that hold only its share of the noise")
        sent = digest_of(tensors_in(message))
        context = context_of(request, sent, quantizer, ring, self.recipe())
        responder.least_survivors = order.ask.setup.needed(len(identity.roster))
        reply = responder.answer(request, message)
        assert isinstance(reply, Introduction | Trained | Scored | Answered)
        try:
            contribution = reply.contribution()
            if ring and isinstance(reply, Trained):
                exact = replace(contribution, tensors=ring.rest_of(reply.upload))
                words = {WORDS: quantizer.encode(exact)}
                words |= ring.encode(
                    reply.upload, responder.received, reply.examples, identity.client
                )
            else:
                words = {WORDS: quantizer.encode(contribution)}
        except BadReplyError as error:
            return Declined(str(error) if self.is_simulated else _without_values(error))
        try:
            with storing():
                client = MaskingClient(identity, self.run, self.vault)
                uploaded, masked = client.upload(order.ask, slot, context, words)
        except RefusedError as error:
            return Declined(error.reason)
        names = [f"{part}/{name}" for part, name, _ in quantizer.formats(contribution.tensors)]
        return Masked(reply.in_clear(responder.shares_scores), names, uploaded, masked, ring)


def _slot_of(request: ClientRequest, asked: Slot, follow_ups: int) -> Slot:
    """Name the sum that a reply belongs in. Each further name would open it for another cohort."""
    match request:
        case Handshake():
            return HANDSHAKE_SLOT
        case Agree():
            return agreement_slot(request.step)
        case Evaluate():
            return scores_slot(request.server_round)
        case Train():
            if asked in (training_slot(request.server_round, n) for n in range(follow_ups + 1)):
                return asked
            raise RefusalError(
                f"it is asked for the sum '{asked.purpose}' of round {asked.round} in round "
                f"{request.server_round}, and its client half has follow_ups = {follow_ups}"
            )
    raise RefusalError("it is asked to mask a reply that holds no sum")


def _without_values(error: BadReplyError) -> str:
    """Word why a contribution is unfit, without the figures that the masks are to hide."""
    if str(error).endswith(protocol.DIVERGED):
        return f"its training has diverged{protocol.DIVERGED}"
    return "what it would upload does not fit the sum"
