"""Carries a server's state over to other clients and classes, and takes single clients out of it.

No strategy has to say what it keeps for each client. That shows in how its initial state for
three clients differs from that for two.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from fedweave.core.tensors import Bundle, Packing, Tensors
from fedweave.federation.registry import ClientInfo
from fedweave.models.class_change import ClassChange
from fedweave.strategies.base.server import ServerHalf


class MisfitError(Exception):
    """Says why an earlier run's state does not fit a later run."""


class ClientRows:
    """Knows the tensors that are named after a client, and the axes that run over the clients."""

    def __init__(self, strategy: ServerHalf) -> None:
        two, three = (_shapes(twin_of(strategy, clients).state) for clients in (2, 3))
        self._names = {
            (key[: number.start()], key[number.end() :])
            for key in three.keys() - two.keys()
            for number in re.finditer(r"(?<!\d)2(?!\d)", key)
            if all(f"{key[: number.start()]}{each}{key[number.end() :]}" in two for each in "01")
        }
        self._axes: dict[str, list[int]] = {}  # of each tensor whose shape is understood
        for key in two.keys() & three.keys():
            sizes = list(zip(two[key], three[key], strict=False))
            if all(each[0] == each[1] or each == (2, 3) for each in sizes):
                self._axes[key] = [axis for axis, each in enumerate(sizes) if each == (2, 3)]

    def unknown(self, state: Bundle, fresh: Bundle) -> list[str]:
        """List the tensors of which it cannot be told whose they are."""
        shapes = _shapes(fresh)
        return [
            key
            for key, shape in _shapes(state).items()
            if shape != shapes.get(key) or self._owner_and_axes(key)[1] is None
        ]

    def reset(self, state: Bundle, fresh: Bundle, client: int) -> list[str]:
        """Set all that is this client's to its initial value. Return the parts that had some."""
        parts, unknown = set(), set(self.unknown(state, fresh))
        for part, name, key in _entries(state):
            owner, axes = self._owner_and_axes(key)
            if key in unknown or not (owner == client or axes):
                continue
            parts.add(part)
            tensor, start = state[part][name], fresh[part][name]
            for axis in axes or ():
                tensor.select(axis, client).copy_(start.select(axis, client))
            if owner == client:
                state[part][name] = start.clone()
        return sorted(parts)

    def resized(self, state: Bundle, fresh: Bundle) -> Bundle:
        """Return the state for as many clients as `fresh` has. Those it lacks start as there."""
        resized: Bundle = {}
        for part, name, key in _entries(state):
            owner, axes = self._owner_and_axes(key)
            tensor, start = state[part][name], fresh.get(part, {}).get(name)
            if axes and start is not None and tensor.ndim == start.ndim:
                tensor = _with_rows_of(start, tensor, axes)
            if owner is None or start is not None:
                resized.setdefault(part, {})[name] = tensor
        for part, name, key in _entries(fresh):
            if self._owner_and_axes(key)[0] is not None:
                resized.setdefault(part, {}).setdefault(name, fresh[part][name])
        return {part: {} for part in fresh} | resized

    def _owner_and_axes(self, key: str) -> tuple[int | None, list[int] | None]:
        for before, after in self._names:
            if found := re.fullmatch(rf"{re.escape(before)}(\d+){re.escape(after)}", key):
                return int(found[1]), self._axes.get(f"{before}0{after}")
        return None, self._axes.get(key)


def begun(strategy: ServerHalf, initial: Tensors) -> ServerHalf:
    """Put a strategy into its initial state, with stand-ins for its clients."""
    strategy.begin(initial, [ClientInfo(0, 1, 0, 0, strategy.statistics_form())] * strategy.clients)
    return strategy


def twin_of(
    strategy: ServerHalf, clients: int | None = None, classes: int | None = None
) -> ServerHalf:
    """Build the same method in its initial state, for other numbers of clients or classes."""
    layout, initial = strategy.layout, dict(strategy.initial)
    if classes:
        initial |= {name: initial[name][[0] * classes] for name in layout.head}
        layout = replace(layout, classes=classes)
    return begun(replace(strategy, layout=layout, clients=clients or strategy.clients), initial)


def take_out(strategy: ServerHalf, state: Bundle, clients: Collection[int]) -> list[str]:
    """Remove from `state` what is these clients' alone, and return the parts that had some.

    `strategy` is in its initial state, and stays so.
    """
    rows, holder, parts = ClientRows(strategy), holding(strategy, state), set()
    for client in clients:
        holder.forget(client)
        parts.update(rows.reset(holder.state, strategy.state, client))
    return sorted(parts)


def holding(strategy: ServerHalf, state: Bundle) -> ServerHalf:
    """Return the same method with this state."""
    holder = replace(strategy)
    holder.initial, holder.members, holder.state = strategy.initial, strategy.members, state
    return holder


def carry_over(
    strategy: ServerHalf, state: Bundle, before: int, change: ClassChange, kept: Collection[int]
) -> Bundle:
    """Fit the state of `before` clients to the clients and classes of `strategy`.

    The `kept` clients keep what is theirs, and the others start as new ones.
    """
    earlier = strategy if before == strategy.clients else twin_of(strategy, before)
    if (grown := _with_classes(earlier, state, change)) is None:
        _check_fit(state, twin_of(earlier, classes=change.before).state)
        raise MisfitError("the classes have changed, and it is unclear how its state holds them")
    _check_fit(grown, earlier.state)
    if gone := [client for client in range(before) if client not in kept]:
        take_out(earlier, grown, gone)
    if before != strategy.clients:
        grown = ClientRows(strategy).resized(grown, strategy.state)
        _check_fit(grown, strategy.state, f"cannot be fitted to {strategy.clients} clients")
    holder = holding(strategy, grown)
    holder.welcome([client for client in range(strategy.clients) if client not in kept])
    return holder.state


def _check_fit(
    state: Bundle, fresh: Bundle, fault: str = "does not fit this run's strategy"
) -> None:
    shapes = _shapes(state)
    for key, shape in _shapes(fresh).items():
        if shapes.get(key) != shape:
            raise MisfitError(f"{key} of its state {fault}")


def _with_classes(strategy: ServerHalf, state: Bundle, change: ClassChange) -> Bundle | None:
    count = len(change.rows)
    if change.rows == tuple(range(change.before)):
        return state
    if count == change.before:  # only a change of length shows which axes are the classes'
        wider = twin_of(strategy, classes=count + 1)
        widened = _with_classes(wider, state, ClassChange(count, (*change.rows, None)))
        narrowing = ClassChange(count + 1, tuple(range(count)))
        return widened and _with_classes(strategy, widened, narrowing)
    if isinstance(now := getattr(strategy, "packing", None), Packing):
        then: Packing = twin_of(strategy, 1, change.before).packing  # type: ignore[attr-defined]
        state = {part: dict(tensors) for part, tensors in state.items()}
        for part, name, _ in _entries(state):
            if (tensor := state[part][name]).shape[-1:] == (then.size,) != (now.size,):
                state[part][name] = change.grow_packed(then.split(tensor))
    return change.grow_state(state, strategy.state)


def _with_rows_of(start: Tensor, tensor: Tensor, axes: list[int]) -> Tensor:
    """Cut or extend these axes to the lengths of `start`, which fills what is new."""
    merged = into = start.clone()
    for axis in axes:
        common = min(start.shape[axis], tensor.shape[axis])
        into, tensor = into.narrow(axis, 0, common), tensor.narrow(axis, 0, common)
    into.copy_(tensor)
    return merged


def _entries(state: Bundle) -> Iterator[tuple[str, str, str]]:
    return ((part, name, f"{part}/{name}") for part in state for name in state[part])


def _shapes(state: Bundle) -> dict[str, torch.Size]:
    return {key: state[part][name].shape for part, name, key in _entries(state)}
