"""Fixes for the scheduler, the iterator and the modules that fairseq trains with."""

import logging
import sys
from collections.abc import Callable
from typing import Any

from fairseq import trainer
from fairseq.data.iterators import EpochBatchIterator
from fairseq.modules.quantization.scalar import ops
from fairseq.nan_detector import NanDetector
from fairseq.optim.lr_scheduler.reduce_lr_on_plateau import ReduceLROnPlateauLRSchedule
from torch import Tensor, nn

from fairseq_ext.patches.patching import wrap


def save_bad_epoch_count(original: Callable, schedule: ReduceLROnPlateauLRSchedule) -> dict:
    """Save the number of epochs without improvement, which fairseq omits from the state."""
    return original(schedule) | {"num_bad_epochs": schedule.lr_scheduler.num_bad_epochs}


def load_bad_epoch_count(
    original: Callable, schedule: ReduceLROnPlateauLRSchedule, state: dict
) -> None:
    """Restore the number of epochs without improvement, which fairseq resets on a resume."""
    original(schedule, state)
    schedule.lr_scheduler.num_bad_epochs = state.get("num_bad_epochs", 0)


def update_shuffle(
    original: Callable, iterator: EpochBatchIterator, epoch: int, shuffle: bool, **kwargs: Any
) -> Any:
    """Pass `shuffle` to a reused sampler. fairseq does not, so --curriculum never ends."""
    if iterator.dataloader is not None:
        iterator.epoch_batch_sampler.shuffle = shuffle
    return original(iterator, epoch, shuffle, **kwargs)


def skip_nan_detector(original: Callable, model: nn.Module) -> NanDetector:
    """Re-raise the trainer's FloatingPointError, unless LOGLEVEL is DEBUG.

    fairseq first repeats the update under its NanDetector, which prints every gradient tensor, and
    whose backward hooks raise StopIteration on a Transformer encoder's output.
    """
    error = sys.exception()
    if error is None or logging.getLogger().isEnabledFor(logging.DEBUG):
        return original(model, backward=False)
    raise error


def calibrate_on_cpu(
    original: Callable,
    values: Tensor,
    scale: Tensor | None = None,
    zero_point: Tensor | None = None,
    bits: int = 8,
) -> tuple[Tensor, Tensor, Tensor]:
    """Calibrate --quant-noise-scalar for a CPU tensor. fairseq moves the scale to CUDA."""
    if scale is None and not values.is_cuda:
        observer = ops.quantization.observer.HistogramObserver()
        observer(values.float())
        scale, zero_point = (tensor.type_as(values) for tensor in observer.calculate_qparams())
    return original(values, scale, zero_point, bits)


def install_hooks() -> None:
    wrap(ReduceLROnPlateauLRSchedule, "state_dict", save_bad_epoch_count)
    wrap(ReduceLROnPlateauLRSchedule, "load_state_dict", load_bad_epoch_count)
    wrap(EpochBatchIterator, "_get_iterator_for_epoch", update_shuffle)
    wrap(trainer, "NanDetector", skip_nan_detector)
    wrap(ops, "emulate_int8_histogram", calibrate_on_cpu)
