"""What a user is told about a mistake in their codec."""

import pytest
import torch

from fedweave.cli.main import main
from fedweave.client_app.reasons import reason_to_tell
from fedweave.errors import UsageError
from fedweave.federation.codecs.checked import CheckedCodec
from fedweave.federation.protocol import BadReplyError
from fedweave.strategies import Codec
from tests.support.runs import SMALL

CHANGE = {"w": torch.ones(2, 3)}


class Faulty(Codec):
    def encode(self, change, memory, random):
        return change, {}

    def decode(self, payload, schema):
        return payload["nope"]


PATH = f"{__name__}.Faulty"


@pytest.mark.parametrize(
    ("encode", "cause"),
    [
        (lambda c: c, "must return a payload and a memory"),
        (lambda c: c | {"v": c["w"]}, "must return a payload and a memory"),
        (lambda c: (c, None), "returned None as its memory"),
        (lambda c: ({"w": c["w"].numpy()}, {}), "'w' is a value of type numpy.ndarray"),
        (lambda c: (c, {"steps": 1}), "memory whose 'steps' is a value of type int"),
        (lambda c: ({0: c["w"]}, {}), "no string"),
        (lambda c: ({"w": c["w"].bfloat16()}, {}), "bfloat16, which NumPy lacks"),
        (lambda c: ({"w": c["w"].to_sparse()}, {}), "not dense"),
        (lambda c: c["secret"], r"raised KeyError: 'secret' \(.*test_mistakes.py, line \d+\)"),
    ],
)
def test_a_bad_encode_is_named_but_not_to_a_devices_server(monkeypatch, encode, cause):
    monkeypatch.setattr(Faulty, "encode", lambda _, change, *__: encode(change))
    with pytest.raises(UsageError, match=f"Faulty.encode .*{cause}") as raised:
        CheckedCodec(path=PATH).encode(CHANGE, {}, None)
    assert reason_to_tell(raised.value).startswith("it cannot encode with the run's codec;")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (None, "None as its change"),
        ({"w": CHANGE["w"].numpy()}, "numpy.ndarray"),
        ({"w": torch.ones(6)}, r"w is torch.float32 \(6,\)"),
    ],
)
def test_a_bad_decode_is_named(monkeypatch, change, cause):
    monkeypatch.setattr(Faulty, "decode", lambda *_: change)
    with pytest.raises(BadReplyError, match=f"Faulty.decode .*{cause}"):
        CheckedCodec(path=PATH).decode(CHANGE, CHANGE)


def test_an_error_in_decode_stops_a_simulation_with_its_file_and_line(capsys):
    assert main(["run", *SMALL, f"transfer={PATH}", "engine.workers=0", "out=run"]) == 1
    line = Faulty.decode.__code__.co_firstlineno + 1
    said = capsys.readouterr().err
    assert f"{PATH}.decode raised KeyError: 'nope' ({__file__}, line {line})" in said
