"""Checks that a server and a device speak the same protocol. A SuperNode does so without torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from flwr.app import Message

from fedweave import __version__
from fedweave.federation.refusals import short_text

PROTOCOL = 3
"""The version of all messages. Raise it when a request, a reply or an assignment changes."""

UNSTATED_PROTOCOL = 1
KEY_PREFIX = "fedweave-"  # in a request's config, which another app may add its own keys to


@dataclass(frozen=True)
class Release:
    """Says which protocol one side speaks, and which version of fedweave it has."""

    protocol: int
    version: str  # empty if it does not say

    @classmethod
    def here(cls) -> Self:
        return cls(PROTOCOL, __version__)

    @classmethod
    def of(cls, stated: Mapping[str, object], prefix: str = "") -> Self:
        protocol, version = stated.get(f"{prefix}protocol"), stated.get(f"{prefix}version", "")
        return cls(protocol if type(protocol) is int else UNSTATED_PROTOCOL, short_text(version))

    def as_dict(self, prefix: str = "") -> dict[str, int | str]:
        return {f"{prefix}protocol": self.protocol, f"{prefix}version": self.version}

    def __str__(self) -> str:
        return f"protocol {self.protocol}" + (f" (fedweave {self.version})" if self.version else "")


def version_mismatch(device: Release, server: Release) -> str | None:
    """Explain why the two cannot work together, or return None if they can."""
    if device.protocol == server.protocol:
        return None
    older = "device" if device.protocol < server.protocol else "server"
    return (
        f"the device speaks {device}, and the server {server}. "
        f"Upgrade fedweave on the {older}, and restart it"
    )


def sender_mismatch(request: Message) -> str | None:
    """Explain why a device cannot read this request, or return None if it can."""
    config: Mapping[str, object] = request.content.get("config", {})
    if config.get(f"{KEY_PREFIX}protocol") == PROTOCOL:
        return None
    return version_mismatch(Release.here(), Release.of(config, KEY_PREFIX))
