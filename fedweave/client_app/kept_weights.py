"""Finds a run's starting weights on a device by their digests, and keeps each body once.

A body is a file in `weights/`, and each run that uses it has a hard link to that file. So a run's
folder opens on its own, and `deploy prune` can tell a body that no run uses.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fedweave.core.files import link_or_copy, replacing
from fedweave.core.tensors import Tensors
from fedweave.errors import DamagedFileError, FedweaveError, RefusalError
from fedweave.federation.requests import Assignment
from fedweave.federation.transports.starts import Manifest, Start, tensor_digest
from fedweave.models.libraries.base import Backbone
from fedweave.models.pretrained import fetch_pretrained
from fedweave.store.device_folder import DeviceFolder
from fedweave.store.run_folder import RunFolder
from fedweave.store.tensor_files import load_tensors, save_tensors

TUNED_BODY = "pretrained.safetensors"  # in a run's folder, unless the body is frozen
SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")  # of installed files
UNREADABLE = "a file in its weights/installed/ cannot be read as weights"
# A server learns which digests were found. So it could try out the values of a private tensor of
# up to so many numbers, such as a bias that holds the class prior.
GUESSABLE = 1000

Draw = Callable[[Start | None], Tensors]
"""Builds the run's network from its seed, around a body if one is given."""


class Search:
    """Collects the tensors of a manifest, whatever they are called where they are found."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._found: Tensors = {}  # by digest

    def lacking(self, only_body: bool = False) -> list[str]:
        wanted = self._manifest.body | ({} if only_body else self._manifest.rest)
        return [name for name, digest in wanted.items() if digest not in self._found]

    def look_in(self, tensors: Tensors) -> None:
        wanted = {*self._manifest.body.values(), *self._manifest.rest.values()}
        for tensor in tensors.values():
            # A file in half precision is loaded into a network in single.
            for each in [tensor, tensor.float()] if tensor.element_size() == 2 else [tensor]:
                if (digest := tensor_digest(each)) in wanted:
                    self._found[digest] = each

    def found(self) -> Start:
        body, rest = (
            {name: self._found[digest] for name, digest in part.items() if digest in self._found}
            for part in (self._manifest.body, self._manifest.rest)
        )
        return Start(body, rest, self._manifest.backbone)


class KeptWeights:
    def __init__(self, folder: DeviceFolder, assignment: Assignment) -> None:
        self._folder, self._assignment = folder, assignment
        self._run = run = RunFolder(folder.runs / assignment.run)
        self._body = run.path / TUNED_BODY if assignment.model.tune == "all" else run.frozen_weights
        self.notices: list[str] = []  # for the server's log

    def load(self) -> Start | None:
        """Return the run's starting weights, if its folder has the very ones that it names."""
        with suppress(DamagedFileError):
            rest, metadata = load_tensors(self._run.starting_weights)
            backbone = Backbone.model_validate(told) if (told := metadata.get("backbone")) else None
            start = Start(load_tensors(self._body)[0], rest, backbone)
            if start.manifest.digest == self._assignment.start:
                return start
        return None

    def times(self) -> tuple[int, ...]:
        """Return when each of the run's files was written, which tells if one is lost or new."""
        files = self._body, self._run.starting_weights
        return tuple(file.stat().st_mtime_ns for file in files if file.exists())

    def gather(self, manifest: Manifest, sent: Tensors, draw: Draw, from_models: bool) -> list[str]:
        """Put the starting weights into the run's folder, or return the names of those it lacks.

        With `from_models`, it also looks in its own models of the run that `init` names.
        """
        if self.load():
            return []
        search = Search(manifest)
        search.look_in(sent)
        if sent.keys() & set(search.lacking()):
            raise RefusalError("the starting weights that it is sent do not match their digests")
        stored = self._folder.weights / f"{manifest.body_digest}.safetensors"
        for file in self._bodies(stored):
            if search.lacking(only_body=True):
                self._look_in_file(search, file)
        for file in self._models() if from_models else ():
            if search.lacking():
                with suppress(DamagedFileError):
                    own = load_tensors(file)[0]
                    search.look_in({n: t for n, t in own.items() if t.numel() > GUESSABLE})
        has_body = not search.lacking(only_body=True)
        if search.lacking() and (has_body or not manifest.backbone):
            search.look_in(draw(replace(search.found(), rest={}) if has_body else None))
        if not (lacking := search.lacking()):
            self._keep(search.found(), stored)
        return lacking

    def _bodies(self, likeliest: Path) -> Iterator[Path]:
        """Yield each file that may hold some of a body, once however many links it has."""
        folder, seen = self._folder, set()
        installed = sorted(folder.installed_weights.rglob("*"))
        files = [likeliest, *(file for file in installed if file.suffix in SUFFIXES)]
        files += sorted(folder.weights.glob("*.safetensors"))
        for run in sorted(folder.runs.glob("[0-9]*"), reverse=True):
            files += [run / TUNED_BODY, RunFolder(run).frozen_weights]
        for file in filter(Path.is_file, files):
            if (inode := file.stat().st_ino) not in seen:
                seen.add(inode)
                yield file

    def _models(self) -> list[Path]:
        init = self._assignment.init
        models = (self._folder.runs / init).glob("models/**/client-*.safetensors") if init else ()
        return sorted(models)

    def _look_in_file(self, search: Search, file: Path) -> None:
        try:
            for tensors in fetch_pretrained(str(file), "", None).state_dicts.values():
                search.look_in(tensors)
        except (FedweaveError, RuntimeError) as error:  # torch's, for a sparse tensor
            if file.is_relative_to(self._folder.installed_weights):
                print(f"{file} is passed over: {error}", flush=True)
                self.notices.append(UNREADABLE)

    def _keep(self, start: Start, stored: Path) -> None:
        try:
            held = Start(load_tensors(stored)[0], {}, None).manifest.body
        except DamagedFileError:
            held = None
        if held != start.manifest.body:
            save_tensors(stored, start.body, {"kind": "weights"})
        if not (self._body.exists() and self._body.samefile(stored)):
            with replacing(self._body) as scratch:
                link_or_copy(stored, scratch)
        save_tensors(self._run.starting_weights, start.rest, start.metadata)
