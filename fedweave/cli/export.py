"""`fedweave export`: writes a run's models as ONNX files."""

import re
import sys
from argparse import Namespace
from collections import Counter

from fedweave.datasets.names import printable
from fedweave.errors import UsageError, require_extra
from fedweave.models.saved import ModelMetadata
from fedweave.serving.model_files import (
    client_as_typed,
    client_names,
    client_number,
    clients_with_models,
    model_file,
    run_at,
)
from fedweave.serving.prediction import load_file
from fedweave.store.served_round import served_round

LONGEST_FILE_NAME = 60  # in characters, of up to four bytes each
OTHER_FORMATS = (
    *(".pt", ".pt2", ".pte", ".pth", ".pkl", ".joblib", ".safetensors", ".ort", ".pmml"),
    *(".tflite", ".h5", ".keras", ".mlmodel", ".mlpackage", ".json", ".csv"),
)


def main(options: Namespace) -> None:
    for module in ("onnx", "onnxscript", "onnxruntime"):
        require_extra(module, "export", "fedweave export")
    from fedweave.serving.exporting.export import export_onnx

    folder, out = run_at(options.folder), options.out
    client = client_as_typed(options.folder, options.client)
    client = client_number(folder, client) if isinstance(client, str) else client
    names = dict(enumerate(client_names(folder)))
    served = served_round(folder, options.round)
    if out.suffix.lower() == ".onnx":
        targets = {client: out}
    elif not out.is_dir() and (out.exists() or out.suffix.lower() in OTHER_FORMATS):
        raise UsageError(
            f"export writes only ONNX: --out {out} should end in .onnx, or be a folder."
        )
    else:
        clients = clients_with_models(served) if client is None else [client]
        files = _file_names({each: names.get(each, "") for each in clients})
        targets = {each: out / name for each, name in files.items()} or {None: out / "global.onnx"}
    sources = {each: model_file(options.folder, each, options.round) for each in targets}
    which = "" if folder.path.is_file() else f" ({served.reason})"
    for each, file in sources.items():
        server_round = ModelMetadata.of(file).round
        owner = {} if each is None else {"client": names.get(each, str(each))}
        model = load_file(file, options.trust, fold=False)
        difference = export_onnx(model, targets[each], owner | {"round": str(server_round)})
        whose = f"client {owner['client']}" if owner and "client" in file.stem else file.stem
        line = f"{targets[each]}: {whose}, round {server_round}{which}"
        print(
            printable(f"{line}, within {difference:.0e} of torch", sys.stdout.encoding), flush=True
        )


def _file_names(names: dict[int, str]) -> dict[int, str]:
    """Name each file after its site, in safe characters, with a number where two would clash."""
    plain = {c: re.sub(r"[^\w-]+", "_", name)[:LONGEST_FILE_NAME] for c, name in names.items()}
    plain = {c: f"client-{c}" if name in ("", str(c)) else name for c, name in plain.items()}
    uses = Counter(name.casefold() for name in plain.values())
    return {
        client: f"{name}.onnx" if uses[name.casefold()] == 1 else f"{name}.{client}.onnx"
        for client, name in plain.items()
    }
