import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from torch import nn
from torchvision import models

from fedcouple.defence.head import AmbiguousOutputLayerError, find_head
from fedcouple.defence.layout import Layout


def arrays_of(module):
    return {name: tensor.numpy() for name, tensor in module.state_dict().items()}


def numbered(arrays):
    return {str(position): array for position, array in enumerate(arrays)}


def shaped(*shapes):
    rng = np.random.default_rng(0)
    return numbered(rng.standard_normal(shape) for shape in shapes)


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 40), 2, enable_nested_tensor=False)


def recurrent(kind, **options):
    cell = kind(8, 20, **options)
    return nn.ModuleDict(
        {"words": nn.Embedding(90, 8), "cell": cell, "out": nn.Linear(20 * (1 + cell.bidirectional), 5)}
    )


TORCH_MODELS = {
    "mlp": lambda: nn.Sequential(nn.Linear(64, 32), nn.BatchNorm1d(32), nn.Linear(32, 10)),
    "as many classes as features": lambda: nn.Sequential(nn.Linear(10, 32), nn.Linear(32, 10)),
    "square": lambda: nn.Sequential(nn.Linear(64, 10), nn.Linear(10, 10)),
    "no bias": lambda: nn.Sequential(nn.Linear(64, 32), nn.Linear(32, 10, bias=False)),
    "no bias anywhere": lambda: nn.Sequential(nn.Linear(8, 32, bias=False), nn.Linear(32, 62, bias=False)),
    "resnet": lambda: models.resnet18(num_classes=7),
    "mobilenet": lambda: models.mobilenet_v3_small(num_classes=7),
    "vision transformer": lambda: models.VisionTransformer(8, 4, 2, 2, 16, 40, num_classes=7),
    "transformer": lambda: nn.Sequential(nn.Embedding(90, 16), encoder(), nn.Linear(16, 4)),
    "language model": lambda: nn.Sequential(nn.Embedding(90, 16), encoder(), nn.Linear(16, 90)),
    "lstm": lambda: recurrent(nn.LSTM, num_layers=2),
    "two-way lstm": lambda: recurrent(nn.LSTM, bidirectional=True),
    "gru": lambda: recurrent(nn.GRU),
}


@pytest.mark.parametrize("with_names", [True, False])
@pytest.mark.parametrize("name", TORCH_MODELS)
def test_finds_a_torch_models_last_linear_layer(name, with_names):
    model = TORCH_MODELS[name]()
    last = [module for module in model.modules() if isinstance(module, nn.Linear)][-1]
    for parameter in last.parameters():
        nn.init.normal_(parameter)
    arrays = arrays_of(model) if with_names else numbered(arrays_of(model).values())
    head = find_head(Layout(arrays))
    np.testing.assert_array_equal(head.rows(arrays[head.weight].ravel()), last.weight.detach())
    if last.bias is None:
        assert head.bias is None
    else:
        np.testing.assert_array_equal(head.offsets(arrays[head.bias]), last.bias.detach())


@pytest.mark.parametrize(
    "body",
    [
        [],
        [(64, 20), (20,)],
        [(3, 3, 1, 8), (8,), (8,), (8,), (8,), (8,), (288, 20), (20,)],
        [(90, 8), (8, 80), (20, 80), (80,)],
        [(90, 8), (8, 60), (20, 60), (2, 60)],
    ],
    ids=["linear", "dense", "convolutional", "lstm", "gru"],
)
def test_reads_keras_kernels_transposed(body):
    arrays = shaped(*body, (20, 5), (5,))
    head = find_head(Layout(arrays))
    assert (head.weight, head.bias) == (str(len(body)), str(len(body) + 1))
    np.testing.assert_array_equal(head.rows(arrays[head.weight].ravel()), arrays[head.weight].T)


@pytest.mark.parametrize("classes", [2, 10])
@pytest.mark.parametrize("names", [("coef_", "intercept_"), ("0", "1")])
def test_rows_reproduce_scikit_learns_probabilities(names, classes):
    inputs, labels = load_digits(n_class=classes, return_X_y=True)
    model = LogisticRegression(alpha=100).fit(inputs / 16, labels)
    head = find_head(Layout(dict(zip(names, (model.coef_, model.intercept_), strict=True))))
    logits = inputs / 16 @ head.rows(model.coef_.ravel()).T + head.offsets(model.intercept_)
    np.testing.assert_allclose(torch.tensor(logits).softmax(1), model.predict_proba(inputs / 16))


def test_pairs_biases_that_come_after_all_the_matrices():
    inputs, labels = load_digits(return_X_y=True)
    model = MLPClassifier((32, 16)).partial_fit(inputs, labels, classes=range(10))
    head = find_head(Layout(numbered([*model.coefs_, *model.intercepts_])))
    assert (head.weight, head.bias, head.classes, head.inputs) == ("2", "5", 10, 16)


@pytest.mark.parametrize("shape", [(1, 6), (6, 1)])
def test_a_single_logit_is_two_classes(shape):
    arrays = shaped(shape, (1,))
    head = find_head(Layout(arrays))
    negative, positive = head.rows(arrays["0"].ravel())
    np.testing.assert_allclose(positive - negative, arrays["0"].ravel())


def test_finds_a_head_that_is_declared_first():
    model = nn.ModuleDict({"out": nn.Linear(32, 10), "body": nn.Linear(64, 32)})
    assert find_head(Layout(arrays_of(model))).weight == "out.weight"


def test_two_heads_are_listed_and_one_can_be_named():
    model = nn.ModuleDict({"body": nn.Linear(64, 32), "digit": nn.Linear(32, 10), "hand": nn.Linear(32, 3)})
    layout = Layout(arrays_of(model))
    with pytest.raises(AmbiguousOutputLayerError, match=r"'digit.weight' \(10 outputs\), 'hand.weight' \(3"):
        find_head(layout)
    with pytest.raises(AmbiguousOutputLayerError, match=r"'2' \(10 outputs\), '4' \(3 outputs\)"):
        find_head(Layout(numbered(arrays_of(model).values())))
    assert find_head(layout, "digit").classes == find_head(layout, "digit.weight").classes == 10
    assert find_head(layout, "none") is None
    with pytest.raises(AmbiguousOutputLayerError, match=r"'foot' is not a matrix.*'digit.weight'"):
        find_head(layout, "foot")


@pytest.mark.parametrize(
    "model",
    [nn.Sequential(nn.Conv2d(1, 4, 3), nn.Conv2d(4, 1, 3)), nn.LSTM(8, 20), encoder()],
    ids=["convolutions", "lstm", "encoder"],
)
def test_a_model_without_a_head_has_none(model):
    assert find_head(Layout(arrays_of(model))) is None


def test_too_many_classes_and_an_adapter_are_no_head():
    assert find_head(Layout(shaped((100_001, 2), (100_001,)))) is None
    assert find_head(Layout(shaped((8, 64), (32, 8)))) is None


@pytest.mark.parametrize("with_names", [True, False])
@pytest.mark.parametrize("name", TORCH_MODELS)
def test_only_the_language_models_outputs_are_not_classes(name, with_names):
    arrays = arrays_of(TORCH_MODELS[name]())
    head = find_head(Layout(arrays if with_names else numbered(arrays.values())))
    assert head.classifies == (name != "language model")
