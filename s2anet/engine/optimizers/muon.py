"""The Muon optimizer for convolutions.

`torch.optim.Muon` accepts only matrices, and computes in bfloat16, which is slow on most CPUs.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from s2anet.errors import UserError
from s2anet.registry import OPTIMIZERS

# Jordan et al.'s polynomial, which moves every singular value close to 1 in five iterations.
NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.7750, 2.0315
ITERATIONS_PER_GRAM = 2, 3  # five on one Gram matrix would amplify TF32's rounding errors
ADAM_RMS = 0.2  # of a typical AdamW update; at this scale both rules share one learning rate
MIN_RANK = 16
FLUSH_THRESHOLD = 1e-15
CHUNK_ELEMENTS_PER_THREAD = 400_000

ParamGroup = dict[str, Any]


def _orthogonalize_stacks(stacks: list[Tensor], bfloat16: bool) -> list[Tensor]:
    """Approximate U V' for each matrix U S V' in `stacks`, which are overwritten.

    Each stack is (n, rows, columns). All have the same `rows`, and `columns >= rows`.
    """
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    input_dtype = stacks[0].dtype
    dtype = torch.bfloat16 if bfloat16 else input_dtype
    for x in stacks:
        x /= torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_(min=1e-12)
    stacks = [x.to(dtype) for x in stacks]
    buffers = [x.new_empty(x.shape) for x in stacks]  # reused; allocation is slow on a CPU
    # An iteration multiplies from the left, so several can run on the small Gram matrices alone.
    for iteration_count in ITERATIONS_PER_GRAM:
        gram, product = torch.cat([x.bmm(x.mT) for x in stacks]).to(input_dtype), None
        for remaining in reversed(range(iteration_count)):
            factor = gram.baddbmm(gram, gram, beta=b, alpha=c)
            factor.diagonal(dim1=1, dim2=2).add_(a)
            product = factor if product is None else factor.bmm(product)
            gram = factor.bmm(gram).bmm(factor) if remaining else gram
        assert product is not None
        factors = product.to(dtype).split([len(x) for x in stacks])
        for stack_factors, x, buffer in zip(factors, stacks, buffers, strict=True):
            torch.bmm(stack_factors, x, out=buffer)
        stacks, buffers = buffers, stacks
    return stacks


@OPTIMIZERS.register_module()
class Muon(torch.optim.Optimizer):
    """Momentum, orthogonalized for each layer (Jordan et al.), at AdamW's scale (Liu et al.).

    Biases, norms and layers with few outputs have a low rank, and get AdamW's update. So do the
    output layers of s2anet's heads, where orthogonalization would move a rare class as far as a
    common one, and any parameter group with `orthogonalize=False`.

    Args:
        params: the parameters or parameter groups.
        lr: the learning rate of both update rules.
        betas: AdamW's coefficients. The first is also Muon's Nesterov momentum.
        weight_decay: decoupled, as in AdamW. Biases and norms have none.
        block: the maximum number of filters that are orthogonalized together, in equal blocks.
            The cost grows with it. With None, for entire layers, it can equal that of a small
            batch.
        bfloat16: multiply the large matrices in bfloat16. Mixed precision sets this on a CPU with
            bfloat16 instructions.
    """

    # torch's GradScaler then sets `grad_scale` and `found_inf`, and does not synchronize.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.05,
        block: int | None = 64,
        bfloat16: bool = False,
    ) -> None:
        if not (lr >= 0 and weight_decay >= 0 and all(0 <= beta < 1 for beta in betas)):
            raise UserError(
                "Muon's lr and weight_decay must be at least 0, and its betas in [0, 1); got "
                f"{lr}, {weight_decay} and {betas}"
            )
        if block is not None and block < MIN_RANK:
            raise UserError(f"Muon's block must be at least {MIN_RANK}, got {block}")
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})
        # These are not in the groups, which loading a state replaces.
        self.defaults |= {"block": block, "bfloat16": bfloat16}

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the weights. A group's `lr` may be a float, or a scalar tensor on their device."""
        with torch.enable_grad():
            loss = closure() if closure else None
        # With a paramwise_cfg, mmengine creates one group per parameter. Equal groups are merged.
        merged_groups: dict[Any, tuple[ParamGroup, list[Tensor]]] = {}
        for group in self.param_groups:
            key = group["lr"], *group["betas"], group["weight_decay"], group.get("orthogonalize")
            trainable = (weight for weight in group["params"] if weight.grad is not None)
            merged_groups.setdefault(key, (group, []))[1].extend(trainable)
        for group, weights in merged_groups.values():
            for chunk in _split_into_chunks(weights):
                self._update_chunk(chunk, group)
        return loss

    def _update_chunk(self, chunk: list[Tensor], group: ParamGroup) -> None:
        weights_by_rule = defaultdict(list)
        for weight in chunk:
            weights_by_rule[_is_orthogonalized(weight, group), weight.ndim > 1].append(weight)
        for (is_orthogonalized, _), weights in weights_by_rule.items():
            grads: list[Any] = [weight.grad for weight in weights]
            if (grad_scale := getattr(self, "grad_scale", None)) is not None:
                torch._foreach_div_(grads, grad_scale)
            (self._apply_muon if is_orthogonalized else self._apply_adamw)(weights, grads, group)

    def _apply_muon(self, weights: list[Tensor], grads: list[Any], group: ParamGroup) -> None:
        beta, means, lr = group["betas"][0], self._get_state_buffers(weights, "mean"), group["lr"]
        if (found_inf := getattr(self, "found_inf", None)) is not None:
            is_finite = found_inf == 0  # otherwise the momentum and the weights do not change
            grads = [grad.where(is_finite, mean) for grad, mean in zip(grads, means, strict=True)]
            lr = lr * is_finite
        torch._foreach_mul_(weights, 1 - lr * group["weight_decay"])
        torch._foreach_lerp_(means, grads, 1 - beta)
        _flush_denormals(means)
        # batches[rows][columns] lists each weight with its update, split into blocks of that shape.
        batches: dict[int, dict[int, list[tuple[Tensor, Tensor]]]] = defaultdict(dict)
        for weight, update in zip(weights, torch._foreach_lerp(grads, means, beta), strict=True):
            # The column order does not matter, and memory order avoids a copy.
            if weight.ndim == 4 and not weight.is_contiguous():
                weight, update = weight.permute(0, 2, 3, 1), update.permute(0, 2, 3, 1)
            rows = _select_block_rows(len(weight), self.defaults.get("block"))
            blocks = update.reshape(len(weight) // rows, rows, -1)
            if rows > blocks.shape[2]:
                weight, blocks = _transpose_blocks(weight, rows), blocks.mT
            batches[blocks.shape[1]].setdefault(blocks.shape[2], []).append((weight, blocks))
        for by_columns in batches.values():
            stacks = [torch.cat([blocks for _, blocks in pairs]) for pairs in by_columns.values()]
            stacks = _orthogonalize_stacks(stacks, self.defaults.get("bfloat16", False))
            for pairs, stack in zip(by_columns.values(), stacks, strict=True):
                rate = lr * (ADAM_RMS * stack.shape[2] ** 0.5)
                if isinstance(rate, Tensor):  # `alpha` takes only a Python number
                    stack, rate = stack.to(weights[0].dtype).mul_(rate), 1
                updates = stack.split([len(blocks) for _, blocks in pairs])
                targets = [weight for weight, _ in pairs]
                views = list(map(Tensor.view_as, updates, targets))
                torch._foreach_add_(targets, views, alpha=-rate)

    def _apply_adamw(self, weights: list[Tensor], grads: list[Any], group: ParamGroup) -> None:
        for weight in weights:
            state = self.state[weight]
            if "square" not in state:  # 0.1.0 stored Muon's momentum for a wide output layer
                state.clear()
            step = state.get("step", 0)  # after loading, an integer or a CPU tensor
            if not isinstance(step, Tensor) or step.device != weight.device:
                state["step"] = weight.new_full((), float(step), dtype=torch.float32)
        means = self._get_state_buffers(weights, "mean")
        adamw(
            weights,
            grads,
            means,
            self._get_state_buffers(weights, "square"),
            max_exp_avg_sqs=[],
            state_steps=[self.state[weight]["step"] for weight in weights],
            fused=True,
            found_inf=getattr(self, "found_inf", None),
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"] if weights[0].ndim > 1 else 0,
            eps=1e-8,
            maximize=False,
        )
        _flush_denormals(means)

    def _get_state_buffers(self, weights: Sequence[Tensor], name: str) -> list[Tensor]:
        for weight in weights:
            if name not in self.state[weight]:
                self.state[weight][name] = torch.zeros_like(weight)
        return [self.state[weight][name] for weight in weights]


def _split_into_chunks(weights: list[Tensor]) -> list[list[Tensor]]:
    """Split CPU `weights` into cache-sized chunks. On a GPU, one chunk saves kernel launches."""
    if not weights or not weights[0].is_cpu:
        return [weights]
    chunks, capacity = [[w for w in weights if w.ndim < 2]], 0
    for weight in sorted((w for w in weights if w.ndim > 1), key=Tensor.numel):
        if weight.numel() > capacity:
            chunks.append([])
            capacity = CHUNK_ELEMENTS_PER_THREAD * torch.get_num_threads()
        chunks[-1].append(weight)
        capacity -= weight.numel()
    return chunks


def _flush_denormals(means: list[Tensor]) -> None:
    """Zero tiny values. A dead channel's momentum decays to denormals, 20x slower on Intel CPUs."""
    for mean in means:
        if mean.is_cpu:
            torch.ops.aten.hardshrink.out(mean, FLUSH_THRESHOLD, out=mean)


def _is_orthogonalized(weight: Tensor, group: ParamGroup) -> bool:
    is_wide = weight.ndim > 1 and min(len(weight), weight.numel() // len(weight)) >= MIN_RANK
    is_output = getattr(weight, "is_output_weight", False)
    return is_wide and not is_output and group.get("orthogonalize", True)


def _select_block_rows(rows: int, max_rows: int | None) -> int:
    """Return the largest divisor of `rows` from `MIN_RANK` to `max_rows`, or else `rows`."""
    sizes = range(min(rows, max_rows or rows), MIN_RANK - 1, -1)
    return next((size for size in sizes if rows % size == 0), rows)


def _transpose_blocks(weight: Tensor, rows: int) -> Tensor:
    """Return a view of the blocks of `rows` filters, with the filters along its last axis."""
    return weight.unflatten(0, (-1, rows)).movedim(1, -1)
