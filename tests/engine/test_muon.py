"""Muon against the SVD, torch's Muon and AdamW."""

import copy

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

from s2anet.engine import Muon
from s2anet.engine.optimizers.muon import _orthogonalize_stacks
from s2anet.models import S2ANetHead
from tests.support.paths import RELEASE_FIXTURES


def orthogonalize(matrix, bfloat16=False):
    if len(matrix) > matrix.shape[1]:
        return orthogonalize(matrix.T, bfloat16).T
    return _orthogonalize_stacks([matrix[None].clone()], bfloat16)[0][0].to(matrix.dtype)


@pytest.mark.parametrize("shape", [(64, 576), (90, 20), (32, 32)])
@pytest.mark.parametrize("rank", [1, 5, 99])
def test_orthogonalization_changes_only_singular_values(shape, rank):
    """Early gradients have a low rank. Rounding errors must not grow in the null space."""
    matrix = torch.randn(shape[0], rank) @ torch.randn(rank, shape[1])
    u, s, v = torch.linalg.svd(matrix.double() / matrix.norm(), full_matrices=False)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    assert_close(orthogonalize(matrix).double(), u * s @ v, atol=5e-3, rtol=0)


def test_orthogonalization_with_tf32_mantissa_stays_bounded():
    matrix = torch.randn(64, 2) @ torch.randn(2, 576)
    assert torch.linalg.matrix_norm(orthogonalize(matrix.half()).float(), 2) < 1.5


@pytest.mark.parametrize("rank", [1, 8, 999])
def test_orthogonalization_in_bfloat16_keeps_direction_and_stays_bounded(rank):
    matrix = torch.randn(64, rank) @ torch.randn(rank, 576)
    approximate, exact = orthogonalize(matrix, bfloat16=True), orthogonalize(matrix)
    assert not torch.equal(approximate, exact)
    assert torch.linalg.matrix_norm(approximate, 2) < 1.5
    u, _, v = torch.linalg.svd(matrix, full_matrices=False)
    assert (u.T @ approximate @ v.T).diagonal()[
        :rank
    ].min() > 0.6  # the polynomial's minimum is 0.68


def test_orthogonalization_of_zero_matrix_is_zero():
    assert not orthogonalize(torch.zeros(16, 16)).any()


def compute_weight_change(shape, build_optimizer, as_matrix=False):
    torch.manual_seed(0)
    start, *gradients = torch.randn(5, *shape).flatten(2) if as_matrix else torch.randn(5, *shape)
    weight = torch.nn.Parameter(start.clone())
    optimizer = build_optimizer([weight])
    for weight.grad in gradients:
        optimizer.step()
    return (weight - start).flatten()


def test_convolution_update_matches_torch_muon():
    options = dict(lr=0.01, weight_decay=0.05, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    actual = compute_weight_change((16, 8, 3, 3), lambda weights: Muon(weights, lr=0.01))
    expected = compute_weight_change(
        (16, 8, 3, 3), lambda weights: torch.optim.Muon(weights, **options), True
    )
    assert (actual - expected).norm() < 0.03 * expected.norm()  # torch's computes in bfloat16


@pytest.mark.parametrize(("shape", "decay"), [((5, 64, 3, 3), 0.05), ((64,), 0)])
def test_bias_and_narrow_layer_updates_match_adamw(shape, decay):
    actual = compute_weight_change(shape, lambda weights: Muon(weights, lr=0.01))
    expected = compute_weight_change(
        shape, lambda w: torch.optim.AdamW(w, 0.01, (0.9, 0.99), weight_decay=decay)
    )
    assert_close(actual, expected)


SHAPES = [(32, 8, 3, 3), (32, 8, 3, 3), (32, 4, 3, 3), (64, 20, 1, 1), (64, 2, 3, 3), (34, 40)]


def compute_svd_update(matrix):
    u, s, v = torch.linalg.svd(matrix.double() / matrix.norm(), full_matrices=False)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return (u * s @ v).float() * 0.2 * max(matrix.shape) ** 0.5


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("block", "chunk_size"), [(None, 10**6), (32, 10**6), (32, 1000)])
def test_batched_update_matches_per_block_svd(monkeypatch, block, chunk_size, layout):
    monkeypatch.setattr("s2anet.engine.optimizers.muon.CHUNK_ELEMENTS_PER_THREAD", chunk_size)
    weights = [torch.zeros(shape) for shape in SHAPES]
    weights = [w.to(memory_format=layout) if w.ndim == 4 else w for w in weights]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    Muon([{"params": [weight]} for weight in weights], lr=1, block=block).step()
    for weight in weights:
        rows = len(weight) if block is None else 17 if len(weight) == 34 else 32
        expected = torch.cat(
            [compute_svd_update(matrix) for matrix in weight.grad.flatten(1).split(rows)]
        )
        assert_close(-weight.flatten(1), expected, atol=2e-3, rtol=0)


def test_output_layer_with_state_from_0_1_0_gets_adamw_update():
    weight = S2ANetHead(20, 16, 16).odm.classify.output.weight
    optimizer, before = Muon([weight], lr=0.01, weight_decay=0), weight.detach().clone()
    group = {"params": [0], "lr": 0.01, "betas": (0.9, 0.99), "weight_decay": 0}
    state_dict = {"state": {0: {"mean": torch.randn_like(weight)}}, "param_groups": [group]}
    optimizer.load_state_dict(state_dict)
    weight.grad = torch.randn_like(weight).sign()
    optimizer.step()
    assert_close(weight.detach(), before - 0.01 * weight.grad)


def test_state_from_0_2_0_continues_adamw_update():
    stored = torch.load(RELEASE_FIXTURES / "0.2.0/model.pth")["optimizer"]["state"]
    state = next(state for state in stored.values() if "square" in state)
    weights = [torch.zeros_like(state["mean"]) for _ in range(2)]
    optimizers = Muon(weights[:1], 0.01), torch.optim.AdamW(weights[1:], 0.01, (0.9, 0.99))
    adamw_state = {"step": state["step"], "exp_avg": state["mean"], "exp_avg_sq": state["square"]}
    for weight, optimizer, values in zip(weights, optimizers, (state, adamw_state), strict=True):
        optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: copy.deepcopy(values)}})
        weight.grad = torch.full_like(weight, 0.01)
        optimizer.step()
    assert weights[0].all()
    assert_close(*weights)


def test_group_without_orthogonalize_matches_adamw():
    actual = compute_weight_change(
        (32, 32), lambda w: Muon([{"params": w, "orthogonalize": False}], lr=0.01)
    )
    expected = compute_weight_change(
        (32, 32), lambda w: torch.optim.AdamW(w, 0.01, (0.9, 0.99), weight_decay=0.05)
    )
    assert_close(actual, expected)


def test_step_reads_no_value_and_has_constant_bmm_count():
    bmm_counts = []
    for copies in (1, 3):
        with FakeTensorMode(), torch.profiler.profile() as profile:
            weights = [torch.zeros(shape) for shape in [*SHAPES, (5,)] * copies]
            for weight in weights:
                weight.grad = torch.ones_like(weight)
            Muon(weights).step()
        bmm_counts.append(
            sum(e.name == "aten::bmm" and is_called_by_optimizer(e) for e in profile.events())
        )
    assert 0 < bmm_counts[0] == bmm_counts[1]


def is_called_by_optimizer(event):
    return event.cpu_parent is not None and event.cpu_parent.name.startswith("Optimizer.step")


@pytest.mark.parametrize("shape", [(16, 16), (16,)])
def test_dead_channel_momentum_is_flushed_to_zero(shape):
    weight = torch.nn.Parameter(torch.randn(shape))
    optimizer = Muon([weight], betas=(0.6, 0.99))
    for step in range(250):
        weight.grad = torch.randn(shape)
        weight.grad[0] *= step == 0
        optimizer.step()
    mean = optimizer.state[weight]["mean"]
    assert not mean[0].any() and mean[1:].all()


def test_tensor_lr_matches_float_lr():
    for shape in (32, 8, 3, 3), (5, 8), (7,):
        actual = compute_weight_change(shape, lambda weights: Muon(weights, lr=torch.tensor(0.01)))
        assert_close(actual, compute_weight_change(shape, lambda weights: Muon(weights, lr=0.01)))


@pytest.mark.parametrize("shape", [(32, 32), (32,)])
def test_loss_scaler_skips_overflowed_step_and_unscales_others(shape):
    start, *gradients = torch.randn(4, *shape)
    results = []
    for scaler, factors in (
        (torch.amp.GradScaler("cpu"), [1, torch.inf, 1]),
        (torch.amp.GradScaler("cpu", enabled=False), [1, None, 1]),
    ):
        weight = torch.nn.Parameter(start.clone())
        optimizer = Muon([weight], lr=0.01)
        for gradient, factor in zip(gradients, factors, strict=True):
            if factor:
                optimizer.zero_grad()
                scaler.scale((weight * gradient).sum() * factor).backward()
                scaler.step(optimizer)
                scaler.update()
        results.append((weight, optimizer.state[weight]))
    assert_close(*results)
