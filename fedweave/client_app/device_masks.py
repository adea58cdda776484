"""Gives a real device its signing key, its roster and its journal for a run's masked sums."""

from functools import partial

from fedweave.client_app.masking import Masker
from fedweave.federation.masking import FolderVault, Identity, Roster, device_identity
from fedweave.federation.requests import Assignment
from fedweave.federation.signing.identities import ROSTER_FILE, read_device_key
from fedweave.federation.signing.signatures import public_bytes
from fedweave.federation.signing.without_kit import run_identity, run_key
from fedweave.federation.transports.vouching import recipe_of
from fedweave.store.device_folder import DeviceFolder

PINNED = "its kit came without a roster, so it has pinned the first that it saw"


class DeviceMasks:
    """Uses the kit's key and roster. A device without a kit makes a key for each run."""

    def __init__(self, folder: DeviceFolder, client: int, assignment: Assignment) -> None:
        self._folder, self._client, self._assignment = folder, client, assignment
        self._journal = folder.runs / assignment.run / "masks"
        self._roster = folder.path / ROSTER_FILE
        self._has_kit = self._roster.exists() or (folder.key.exists() and folder.authority.exists())

    def public_key(self) -> bytes:
        key = read_device_key(self._folder.key) if self._has_kit else run_key(self._journal)
        return public_bytes(key.public_key())

    def masker(self, notices: list[str]) -> Masker:
        def identity(offered: Roster | None) -> Identity:
            if not self._has_kit:
                return run_identity(self._journal, self._client, offered)
            had_roster = self._roster.exists()
            found = device_identity(self._folder.path, self._client, offered)
            notices.extend([] if had_roster else [PINNED])
            return found

        recipe = partial(recipe_of, self._assignment)
        return Masker(identity, self._assignment.run, FolderVault(self._journal), recipe)
