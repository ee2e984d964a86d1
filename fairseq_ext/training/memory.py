"""An estimate of the memory that training needs, and the check that it can fit."""

import ctypes
import logging
import os
import platform
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from fairseq.trainer import Trainer
from torch import nn

from fairseq_ext.errors import UserError
from fairseq_ext.optim.muon import is_layer_matrix

logger = logging.getLogger(__name__)

_RUNTIME_BYTES = 850_000_000  # Python, torch and the other libraries
# Bytes of activations for each token of a batch and each input and output of a layer's matrix.
_ACTIVATION_BYTES = 4
_TOKENS_PER_SENTENCE = 30  # assumed with --batch-size alone
_STATE_COUNTS = {"adam": 2, "adamax": 2, "adadelta": 2, "muon": 2, "adafactor": 0, "sgd": 0}
# From this size of the weights, freed tensors are returned to the operating system.
_MIN_LARGE_MODEL_BYTES = 500_000_000
# Parameters of mallopt(3), and their values for such a model.
_RELEASING_ALLOCATOR = {-1: 1 << 24, -3: 1 << 20, -4: 1 << 16}  # trim and mmap thresholds, mmap max
_CGROUP_LIMIT_FILES = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


@dataclass(frozen=True)
class MemoryEstimate:
    """The parts of one training process's peak memory, in bytes."""

    weights: int
    gradients: int
    optimizer_state: int
    activations: int

    @property
    def minimum(self) -> int:
        """The bytes that every update needs, whatever the batch size."""
        return self.weights + self.gradients + self.optimizer_state

    @property
    def peak(self) -> int:
        """The expected peak of the resident set size."""
        if self.weights >= _MIN_LARGE_MODEL_BYTES:  # Gradients replace the activations.
            transient = max(self.gradients, self.activations)
        else:  # Fragmentation of the heap adds about as much as the activations.
            transient = self.gradients + 2 * self.activations
        return self.weights + self.optimizer_state + transient + _RUNTIME_BYTES


def is_large_model(model: nn.Module) -> bool:
    """Return whether training `model` should give up some speed to return freed memory."""
    return sum(weight.nbytes for weight in model.parameters()) >= _MIN_LARGE_MODEL_BYTES


def configure_allocator() -> None:
    """Make glibc unmap each freed tensor, which `tune_process` prevents.

    That costs page faults, but otherwise the heap fragments, by 3 GB at NLLB-600M's shape.
    """
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in _RELEASING_ALLOCATOR.items():
            ctypes.CDLL(None).mallopt(parameter, value)


def trim_heap() -> None:
    """Return the pages of glibc's free heap blocks, which it reuses before it maps new memory."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def estimate_memory(model: nn.Module, optimizer_name: str, token_count: int) -> MemoryEstimate:
    """Return the memory for training `model` on batches with `token_count` tokens on each side."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    matrices = [weight for weight in model.parameters() if is_layer_matrix(weight)]
    gradients = sum(weight.nbytes for weight in trained)
    optimizer_state = _STATE_COUNTS.get(optimizer_name, 1) * gradients
    if optimizer_name == "muon":  # A layer's matrix has one moment.
        optimizer_state -= sum(weight.nbytes for weight in matrices if weight.requires_grad)
    feature_count = sum(sum(weight.shape) for weight in matrices)
    return MemoryEstimate(
        weights=sum(weight.nbytes for weight in model.parameters()),
        gradients=gradients,
        optimizer_state=optimizer_state,
        activations=round(_ACTIVATION_BYTES * feature_count * token_count),
    )


def get_memory_limit(device: torch.device) -> int | None:
    """Return the bytes of memory that `device` has, within a container's limit, if known."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = []
    with suppress(AttributeError, ValueError):  # Windows has no `sysconf`.
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for name in _CGROUP_LIMIT_FILES:
        with suppress(OSError, ValueError):  # The file is absent, or holds "max".
            limits.append(int(Path(name).read_bytes()))
    return min(limits, default=None)


def check_memory(trainer: Trainer) -> None:
    """Log the memory that `trainer` will need, and raise UserError if no batch size can fit."""
    cfg = trainer.cfg
    token_count = cfg.dataset.max_tokens or _TOKENS_PER_SENTENCE * cfg.dataset.batch_size
    if getattr(cfg.criterion, "rdrop_alpha", 0):
        token_count *= 2
    estimate = estimate_memory(trainer.get_model(), cfg.optimizer._name, token_count)
    limit = get_memory_limit(trainer.device)
    parts = ", ".join(
        f"{name.replace('_', ' ')} {size / 1e9:.1f}" for name, size in vars(estimate).items()
    )
    message = f"fine-tuning needs about {estimate.peak / 1e9:.1f} GB of memory ({parts})"
    if limit is not None:
        message += f", and this machine has {limit / 1e9:.1f} GB"
    # Sharding and CPU offloading keep only a part of the state on each device.
    is_sharded = trainer.is_fsdp or cfg.distributed_training.zero_sharding != "none"
    if limit is None or is_sharded or estimate.peak <= limit:
        logger.info(message)
    elif estimate.minimum <= limit:
        logger.warning("%s: if it runs out, lower --max-tokens and raise --update-freq", message)
    else:
        raise UserError(
            f"{message}: pass --freeze-embeddings, --freeze-encoder-layers N or "
            "--freeze-decoder-layers N, or import the model with --trim-vocab"
        )
