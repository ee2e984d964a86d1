"""A fused step for fairseq's Adam."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from fairseq.optim.adam import Adam


def step_fused_adam(original: Callable, adam: Adam, closure: Callable | None = None) -> Any:
    """Make the update of `original`, `Adam.step`, in one pass over the weights instead of eight."""
    is_supported = all(
        not group.get("amsgrad")
        and weight.dtype == torch.float32
        and weight.is_contiguous()  # The kernel ignores strides.
        and not weight.grad.is_sparse
        for group in adam.param_groups
        for weight in group["params"]
        if weight.grad is not None
    )
    if closure is not None or not is_supported:
        return original(adam, closure)
    for group in adam.param_groups:
        weights_by_step = defaultdict(list)
        for weight in group["params"]:
            if weight.grad is None:
                continue
            state = adam.state[weight]
            if not state:
                zeros = torch.zeros_like(weight)
                state.update(step=0, exp_avg=zeros, exp_avg_sq=zeros.clone())
            state["step"] += 1
            weights_by_step[int(state["step"])].append(weight)
        beta1, beta2 = group["betas"]
        for step, weights in weights_by_step.items():
            torch._fused_adamw_(
                [weight.data for weight in weights],
                [weight.grad.contiguous() for weight in weights],
                [adam.state[weight]["exp_avg"] for weight in weights],
                [adam.state[weight]["exp_avg_sq"] for weight in weights],
                [],
                [torch.tensor(float(step), device=weights[0].device)] * len(weights),
                lr=group["lr"],
                beta1=beta1,
                beta2=beta2,
                weight_decay=group["weight_decay"],
                # fairseq adds epsilon before the bias correction.
                eps=group["eps"] / math.sqrt(1 - beta2**step),
                amsgrad=False,
                maximize=False,
            )
    return None
