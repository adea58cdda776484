"""Chooses the small ring of each try at a masked sum of changes, and judges what it gave."""

from collections.abc import Sequence
from dataclasses import replace

from fedweave.core.seeding import derive_seed
from fedweave.core.settings.run import Recipe
from fedweave.core.tensors import Bundle
from fedweave.errors import RunError
from fedweave.federation.codecs.base import SMALL, shapes_of
from fedweave.federation.exchanges.training import Training
from fedweave.federation.ring import Arrays, Group, Opened, Ring
from fedweave.federation.ring_groups import (
    groups_of,
    nearest_base,
    spread_of,
    starts_of,
    with_known_bases,
)
from fedweave.federation.ring_sizes import Scale, Sizes, Spare, farthest_move
from fedweave.federation.state import RunState
from fedweave.federation.summation import Total

PEAK = 4.5  # a size, in root mean squares
FIRST_SIZE = 0.6  # times the largest likely change, which the headroom then just covers
WEIGHT_OF_ZEROS = 0.1  # for a first guess, if the changes have no weights to start from
TOO_COARSE = 8  # times the step that a sum called for

FOR_SMALL = Spare(finer=2, wider=2)  # a part's small tensors form one group, and differ in scale
FOR_NO_MODEL = Spare(finer=4)  # such as a control variate, whose errors add up over the rounds
FOR_GUESS = Spare(finer=3)
FOR_REPEAT = Spare(finer=1, wider=2)
FOR_NOISE = Spare(finer=1, wider=1)  # where a repeat would cost budget
FOR_GUESS_WITH_NOISE = Spare(finer=4, wider=4)


class UnfitSumError(Exception):
    """Says why a sum must be asked for again."""


class CompressedSum:
    """Follows one exchange through its sums, which must all have the same survivors.

    The first expects the last round's sizes, and the second those that the first has measured.
    The third has a ring that nothing can outgrow.
    """

    def __init__(self, run: RunState, training: Training, recipe: Recipe) -> None:
        strategy = run.strategy
        self._run, self._training, self._is_noised = run, training, strategy.privacy.per_record
        self._schema, self._recipe = training.schema(), recipe
        self._sent = sent = strategy.send_to_each(training.contributors[:1])[0]
        self._expected = run.change_sizes.after(training.server_round - 1)
        self._measured: Sizes = {}
        self._sums = 0  # that have been opened
        # A client's share of the noise hides nothing that the client has rounded by itself.
        has_shares = self._is_noised and strategy.release_share()
        exact = self._schema if has_shares else run.options.exact_parts
        schema = {part: each for part, each in self._schema.items() if part not in exact}
        shapes = shapes_of(strategy.initial, strategy.layout.parameters)
        groups = list(groups_of(schema, sent, shapes, training.quantizer().weighting))
        groups = with_known_bases(groups, sent, self._expected)
        self._known = {group.part for group in groups if group.key in self._expected}
        # A part of zeros stays exact until a sum has shown that it holds no variances or counts.
        signed = {"model", *self._known}
        for group in groups:
            likes = schema[group.part] | sent.get(group.part, {})
            if group.part not in signed and any(likes[name].any() for name in group.names):
                signed.add(group.part)
        self._groups = [group for group in groups if group.part in signed]
        self._waiting = [group for group in groups if group.part not in signed]

    def next_ring(self) -> Ring | None:
        """Choose the ring of the next uploads. None if they hold nothing to compress."""
        training = self._training
        self._scale = Scale(len(training.contributors), self._run.options.coarseness)
        seed = derive_seed(self._run.strategy.seed, "ring", training.server_round)
        starts = (each for group in self._groups for each in starts_of(group, self._sent))
        is_guessed = any(group.key not in self._expected for group in self._groups)
        usual = spread_of(starts) if is_guessed else 0
        groups = tuple(self._scaled(group, usual or WEIGHT_OF_ZEROS) for group in self._groups)
        self._ring = Ring(seed=seed, groups=groups)
        return self._ring if groups else None

    def completed(self, exact: Total, arrays: Arrays) -> Total:
        """Add the compressed tensors to the total of the others, or raise `UnfitSumError`."""
        sums = {part: dict(tensors) for part, tensors in exact.sums.items()}
        if self._groups:
            changes, sent = self._open(arrays, exact.clients), self._training.sent_to_all()
            for group in self._groups:
                weight = exact.weight if group.is_weighted else len(exact.clients)
                for name, start in zip(group.names, starts_of(group, sent), strict=True):
                    sums[group.part][name] = changes[group.part][name].add_(start, alpha=weight)
            self._check_bases(sums, exact.clients)
            self._note_sizes(self._ring.groups, exact.clients)
            if self._sums == 1 and not self._is_noised and self._is_too_coarse():
                raise UnfitSumError("was too small for its step")
        self._learn_of_waiting(sums, exact.clients)
        sums = {part: dict(sorted(tensors.items())) for part, tensors in sums.items()}
        return replace(exact, sums=sums, schema=self._schema)

    def _scaled(self, group: Group, usual_weight: float) -> Group:
        """Give a group the bits and the step of the next sum."""
        weight = self._weight_of(self._training.contributors, group)
        if self._sums == 2:
            return group.model_copy(update={"weight": weight})
        is_small = self._schema[group.part][group.names[0]].numel() <= SMALL
        spares = [Spare(), *[FOR_SMALL] * is_small, *[FOR_NOISE] * self._is_noised]
        spares += [] if group.base or group.part == "model" else [FOR_NO_MODEL]
        if self._sums:
            size = self._measured[group.key]
            spares.append(FOR_REPEAT)
        elif group.key in self._expected:
            size = self._expected[group.key]
        else:
            size = self._guess(group, usual_weight)
            spares.append(FOR_GUESS_WITH_NOISE if self._is_noised else FOR_GUESS)
        bits, step = self._scale.ring(size, *spares)
        return group.model_copy(update={"weight": weight, "bits": bits, "step": step})

    def _guess(self, group: Group, usual_weight: float) -> float:
        """Allow for a change as large as the weights, unless the recipe cannot move them so far."""
        move = max(spread_of(starts_of(group, self._sent)), usual_weight)
        if group.base and not self._is_noised:
            examples = max(map(self._training.size_of, self._training.contributors))
            recipes = self._recipe.by_client()
            move = min(move, max(farthest_move(each, examples) for each in recipes))
        return FIRST_SIZE * move

    def _open(self, arrays: Arrays, survivors: Sequence[int]) -> Bundle:
        """Measure the sum of the changes, and return it unless it has wrapped around."""
        opened, groups = self._ring.open(arrays, self._schema), self._ring.groups
        self._sums += 1
        self._measured = {group.key: self._size_of(group, opened) for group in groups}
        if not opened.has_wrapped:
            return self._ring.decode(opened, self._schema)
        if self._sums == 3:
            raise RunError(
                f"Round {self._training.server_round}: the sum does not match its checksum, so one "
                "of its clients sent a wrong contribution."
            )
        self._note_sizes([group for group in groups if group.part in self._known], survivors)
        raise UnfitSumError("outgrew its ring")

    def _size_of(self, group: Group, opened: Opened) -> float:
        """Estimate a size without the rounding, which would otherwise feed on itself."""
        size, integers = PEAK * opened.spreads[group.key], opened.integers[group.key]
        largest = 0 if opened.has_wrapped else max(-int(integers.min()), int(integers.max()))
        return max(size, (largest - self._scale.noise) * group.step)

    def _note_sizes(self, groups: Sequence[Group], survivors: Sequence[int]) -> None:
        sizes = {
            group.key: self._measured[group.key] * group.weight / self._weight_of(survivors, group)
            for group in groups
        }
        self._run.change_sizes.note(self._training.server_round, sizes)

    def _is_too_coarse(self) -> bool:
        """Tell whether rounding has drowned the change of some part as a whole."""
        excess = dict.fromkeys(self._schema, 0.0)
        for group in self._ring.groups:
            if size := self._measured[group.key]:
                coarsest = TOO_COARSE * self._scale.step(size)
                excess[group.part] += group.count(self._schema) * (group.step**2 - coarsest**2)
        return max(excess.values()) > 0

    def _check_bases(self, sums: Bundle, survivors: Sequence[int]) -> None:
        """Start over if a part's first sum shows that it is no change to what it was taken for."""
        rebased = [
            each
            for part in sorted({group.part for group in self._groups})
            for each in self._rebased([g for g in self._groups if g.part == part], sums, survivors)
        ]
        self._known |= {group.part for group in self._groups}
        if rebased != self._groups:
            self._groups, self._sums = rebased, 0
            raise UnfitSumError("was coded as a change to the wrong model")

    def _learn_of_waiting(self, sums: Bundle, survivors: Sequence[int]) -> None:
        for part in {group.part for group in self._waiting}:
            groups = [group for group in self._waiting if group.part == part]
            if any((sums[part][name] < 0).any() for group in groups for name in group.names):
                for group in self._rebased(groups, sums, survivors):
                    weight = self._weight_of(survivors, group)
                    changes = (
                        sums[part][name] / weight - group.start_of(name, self._sent)
                        for name in group.names
                    )
                    sizes = {group.key: PEAK * spread_of(changes)}
                    self._run.change_sizes.note(self._training.server_round, sizes)

    def _rebased(self, groups: list[Group], sums: Bundle, survivors: Sequence[int]) -> list[Group]:
        """Give one part's groups the base that is nearest to its mean, unless it has had a sum."""
        if (first := groups[0]).part in self._known:
            return groups
        weight = self._weight_of(survivors, first)
        mean = {name: sums[first.part][name] / weight for group in groups for name in group.names}
        base = nearest_base(mean, first.base, self._sent)
        return [group.on(base) for group in groups]

    def _weight_of(self, clients: Sequence[int], group: Group) -> int:
        if self._is_noised or not group.is_weighted:
            return len(clients)
        return sum(max(1, self._training.size_of(client)) for client in clients)
