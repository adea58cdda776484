"""The networks for rows and signals, and the defaults that follow the data."""

import pytest
import torch
from torch import nn

from fedweave.conf.compose import parse_overrides
from fedweave.core.settings.inputs import ModelSettings
from fedweave.errors import UsageError
from fedweave.models.model import build_model

TABLE, SIGNAL = ["dataset=table"], ["dataset=npz", "dataset.kind=signal"]


class ForRows(nn.Module):
    def __init__(self, in_features, num_classes):
        super().__init__()
        self.hidden, self.out = nn.Linear(in_features, 5), nn.Linear(5, num_classes)

    def forward(self, rows):
        return self.out(self.hidden(rows).tanh())


class ForSignals(nn.Module):
    def __init__(self, in_channels):
        super().__init__()
        self.gru, self.out = nn.GRU(in_channels, 5, batch_first=True), nn.Linear(5, 10)

    def forward(self, windows):
        return self.out(self.gru(windows.mT)[0][:, -1])


def built(name, shape, **keys):
    return build_model(ModelSettings(name=name, **keys), shape, tuple("abc"), seed=0)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        *((name, shape) for name in ("linear", "mlp") for shape in [(1,), (2, 7), (5, 6, 3)]),
        *(("cnn1d", shape) for shape in [(1, 1), (3, 17), (9, 128), (2, 129), (1, 5001)]),
        ("har_cnn", (9, 128)),
        (f"{__name__}.ForRows", (4,)),
        (f"{__name__}.ForSignals", (2, 7)),
    ],
)
def test_a_network_fits_itself_to_the_inputs(name, shape):
    model = built(name, shape)
    assert model.network(torch.ones(2, *model.inputs.network_shape)).shape == (2, 3)


def test_har_cnn_has_the_published_layers():
    convolutions = (9 * 9 + 1) * 32 + (32 * 9 + 1) * 64
    dense = (1664 + 1) * 1024 + (1024 + 1) * 512 + (512 + 1) * 3
    assert (
        sum(map(torch.numel, built("har_cnn", (9, 128)).initial.values())) == convolutions + dense
    )


@pytest.mark.parametrize(
    ("name", "shape", "said"),
    [
        (
            "lenet5",
            (4,),
            "lenet5 cannot take rows that are encoded as 4 inputs. Choose from linear, mlp,",
        ),
        ("mobilenet_v2", (2, 64), "mobilenet_v2 cannot take windows"),
        ("cnn1d", (4,), "cnn1d cannot take rows"),
        ("cnn1d", (8, 8, 1), "cnn1d cannot take grey images"),
        ("har_cnn", (9, 27), "har_cnn cannot take windows of 9 channels × 27 steps"),
        (f"{__name__}.ForRows", (2, 7), "ForRows cannot take windows"),
    ],
)
def test_an_unsuited_network_is_refused_by_name(name, shape, said):
    with pytest.raises(UsageError, match=said):
        built(name, shape)


def test_a_frozen_body_does_not_take_rows_for_its_features():
    rows = torch.randn(2, 64, generator=torch.manual_seed(0))  # as wide as the features
    frozen, plain = built("mlp", (64,), tune="head"), built("mlp", (64,))
    assert torch.equal(frozen.network(rows), plain.network(rows))


@pytest.mark.parametrize(
    ("overrides", "name"),
    [([], "lenet5"), (TABLE, "mlp"), (SIGNAL, "cnn1d"), ([*TABLE, "model=linear"], "linear")],
)
def test_the_default_model_follows_the_data(overrides, name):
    assert parse_overrides(overrides).model.name == name


@pytest.mark.parametrize(
    ("overrides", "rate"),
    [([], 0.02), (["task=labels"], 0.1), (["task=labels", "train.lr=0.03"], 0.03)],
)
def test_the_default_rate_follows_the_task_unless_it_is_given(overrides, rate):
    assert parse_overrides([*TABLE, *overrides]).train.lr == rate
