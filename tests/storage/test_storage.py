import json
import math
import os
import pickle
from dataclasses import dataclass
from typing import Any

import pytest
import torch
from botorch.models.kernels import CategoricalKernel
from botorch.models.utils.gpytorch_modules import (
    get_covar_module_with_dim_scaled_prior,
    get_matern_kernel_with_gamma_prior,
)
from botorch.utils.constraints import LogTransformedInterval
from gpytorch import constraints, kernels, means, priors
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch.testing import assert_close

from botorch_empirical import InputError
from botorch_empirical.storage import Storable, storable
from botorch_empirical.storage.files import write_atomically

X = torch.linspace(0.1, 0.9, 8, dtype=torch.float64).reshape(4, 2)


@storable
@dataclass(frozen=True)
class Box(Storable):
    content: Any


@storable
@dataclass(frozen=True)
class Crate(Storable):
    content: Any


class Tilted(means.Mean):
    def __init__(self, d=2):
        super().__init__()
        self.layer = torch.nn.Linear(d, 1)

    def forward(self, x):
        return self.layer(x).squeeze(-1)


class Wider(kernels.RBFKernel):
    def forward(self, x1, x2, **options):
        return super().forward(x1 / 2, x2 / 2, **options)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "prior.safetensors"


def round_trip(value, path, *modules):
    Box(value).save(path)
    return Box.load(path, *modules).content


def scrambled(module):
    for parameter in module.double().parameters():
        parameter.data = torch.rand_like(parameter) + 0.1
    return module


def standard_modules():
    K, P, C = kernels, priors, constraints
    exp = {"transform": torch.exp, "inv_transform": torch.log}
    registered = K.RQKernel()
    registered.register_prior("alpha_prior", P.HalfNormalPrior(2.0), "alpha")
    return [
        get_covar_module_with_dim_scaled_prior(2),
        get_matern_kernel_with_gamma_prior(2),
        K.MaternKernel(0.5, lengthscale_constraint=C.Interval(0.1, 3.0)),
        K.RBFKernel(lengthscale_constraint=C.Positive(**exp)),
        K.RBFKernel(lengthscale_constraint=LogTransformedInterval(0.01, 9.0, 1.0)),
        K.RBFKernel(
            batch_shape=torch.Size([3]), lengthscale_prior=P.UniformPrior(0, 9)
        ),
        K.RBFKernel(lengthscale_prior=P.NormalPrior(0.0, 2.0, transform=torch.log)),
        registered,
        K.ScaleKernel(K.RBFKernel(active_dims=[1]), P.HalfCauchyPrior(1.0)),
        K.PeriodicKernel(P.SmoothedBoxPrior(0.1, 2.0)) * K.LinearKernel(2)
        + K.ConstantKernel(constant_prior=P.HorseshoePrior(1.0)),
        K.PolynomialKernel(3, P.GammaPrior(2.0, 1.0)) + K.CosineKernel(),
        K.PiecewisePolynomialKernel(1),
        K.SpectralMixtureKernel(2, 2),
        CategoricalKernel(ard_num_dims=2),
        means.ZeroMean(),
        means.ConstantMean(P.NormalPrior(0.0, 1.0), C.LessThan(5.0)),
        means.LinearMean(2),
        means.LinearMean(2, bias=False).requires_grad_(False),
    ]


def behaviour(module):
    values = module(X)
    named = module.named_priors()
    return {
        "values": values.to_dense(),
        "priors": {k: p.log_prob(read(owner)) for k, owner, p, read, _ in named},
        "trainable": {k: p.requires_grad for k, p in module.named_parameters()},
    }


@pytest.mark.parametrize("module", standard_modules(), ids=lambda m: type(m).__name__)
def test_standard_modules_reload_unaided(module, path):
    module = scrambled(module)
    state = torch.get_rng_state()
    loaded = round_trip(module, path)
    assert torch.get_rng_state().equal(state)
    assert type(loaded) is type(module)
    assert_close(behaviour(loaded), behaviour(module), rtol=1e-7, atol=0)
    assert loaded(X).to_dense().equal(module(X).to_dense())


leaves = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
)


@given(
    st.recursive(
        leaves,
        lambda inner: (
            st.lists(inner)
            | st.tuples(inner, inner)
            | st.dictionaries(st.text() | st.integers(), inner)
            | st.builds(Crate, inner)
        ),
    )
)
def test_plain_values_keep_their_type(tmp_path_factory, value):
    path = tmp_path_factory.getbasetemp() / "values"
    assert repr(round_trip(value, path)) == repr(value)


def test_views_empty_tensors_and_nan(path):
    values = [X, X.T, X[0].expand(3, 2), X[:0], X.long(), X > 0.5, math.nan]
    assert_close(round_trip(values, path), values, rtol=0, atol=0, equal_nan=True)


def test_custom_modules_are_passed_to_load(path):
    saved = [scrambled(Tilted()), scrambled(kernels.ScaleKernel(Wider() + Wider(2)))]
    with pytest.raises(InputError, match="custom Tilted"):
        round_trip(saved, path)
    with pytest.raises(InputError, match="differs from the saved one"):
        Box.load(path, Tilted(3))
    mean = Tilted()
    before = mean.layer.weight.clone()
    loaded = Box.load(path, Wider(), Wider(2), mean_module=mean).content
    assert_close(*([behaviour(m) for m in side] for side in (loaded, saved)))
    assert mean.layer.weight.equal(before)


def test_a_custom_constraint_makes_its_kernel_custom(path):
    def kernel():
        square = constraints.Positive(transform=torch.square, inv_transform=torch.sqrt)
        return kernels.RBFKernel(lengthscale_constraint=square)

    saved = scrambled(kernel())
    with pytest.raises(InputError, match="custom RBFKernel"):
        round_trip(saved, path)
    assert_close(behaviour(Box.load(path, kernel()).content), behaviour(saved))


def test_every_truncation_is_refused(path):
    Box(X).save(path)
    data = path.read_bytes()
    for length in range(0, len(data), 7):
        path.write_bytes(data[:length])
        with pytest.raises(InputError, match="truncated"):
            Box.load(path)


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (None, "not saved by botorch_empirical"),
        ({"version": 2, "content": {}}, "version 2.*Upgrade"),
        ({"version": 1, "content": {"class": "Crate"}}, "Use Crate.load"),
        ({"version": 1, "content": {"class": "Box"}}, "damaged"),
        ({"version": 1, "content": {"class": "Box", "arguments": {}}}, "damaged"),
        (
            {
                "version": 1,
                "content": {
                    "class": "Box",
                    "arguments": {"content": {"class": "Path"}},
                },
            },
            "Path, which is not a known class",
        ),
    ],
)
def test_other_files_get_a_clear_error(path, header, message):
    save_file({"a": X}, path, header and {"botorch_empirical": json.dumps(header)})
    with pytest.raises(InputError, match=message):
        Box.load(path)


def test_pickles_folders_and_missing_files(path):
    with pytest.raises(FileNotFoundError):
        Box.load(path)
    with pytest.raises(FileNotFoundError, match="folder"):
        Box(1).save(path / "inside")
    with pytest.raises(InputError, match="folder"):
        Box.load(path.parent)
    path.write_bytes(pickle.dumps(list(range(99))))
    with pytest.raises(InputError, match="not a saved prior"):
        Box.load(path)


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    Box(1).save(path)
    with pytest.raises(InputError, match="object cannot be saved"):
        Box(object()).save(path)
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        Box(2).save(path)
    assert Box.load(path) == Box(1)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(os.name != "posix", reason="needs modes and named pipes")
def test_saving_keeps_a_private_file_private_and_replaces_no_pipe(tmp_path):
    (tmp_path / "private").touch(0o600)
    write_atomically(tmp_path / "private", b"new")
    assert (tmp_path / "private").stat().st_mode & 0o777 == 0o600
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="not a regular file"):
        write_atomically(tmp_path / "pipe", b"new")
