"""The subclass of fairseq's `Trainer` that every run uses."""

import functools
import gc
import logging
import random
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any
from unittest import mock

import numpy as np
import torch
from fairseq import checkpoint_utils, utils
from fairseq.criterions import FairseqCriterion
from fairseq.data.iterators import EpochBatchIterator
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.file_io import PathManager
from fairseq.tasks import FairseqTask
from fairseq.tasks.language_modeling import LanguageModelingTask
from fairseq.trainer import Trainer as FairseqTrainer
from omegaconf import DictConfig

from fairseq_ext.checkpoints import (
    DICTIONARY_FINGERPRINT_KEY,
    FINGERPRINT_KEY,
    LAUNCH_CONFIG_KEY,
    State,
    check_checkpoint,
    hash_dictionary,
    read_checkpoint,
)
from fairseq_ext.errors import UserError
from fairseq_ext.ops.matmul import supports_bfloat16
from fairseq_ext.optim.muon import mark_layer_matrices
from fairseq_ext.run_config import FlatConfig
from fairseq_ext.tasks.generator import SearchGenerator
from fairseq_ext.training.divergence import DivergenceDetector
from fairseq_ext.training.finetuning import prepare_initial_state
from fairseq_ext.training.memory import configure_allocator, is_large_model, trim_heap

logger = logging.getLogger(__name__)


class Trainer(FairseqTrainer):
    """Adds a seed for each batch, --bf16 without a TPU, and checkpoints that resume exactly."""

    def __init__(self, cfg: DictConfig | Namespace, *args: Any, **kwargs: Any) -> None:
        if isinstance(cfg, Namespace):
            cfg = convert_namespace_to_omegaconf(cfg)
        uses_autocast = cfg.common.bf16 and not cfg.common.tpu
        if uses_autocast:  # fairseq would cast the weights, which stay float32.
            cfg.common.bf16 = cfg.common.memory_efficient_bf16 = False
        super().__init__(cfg, *args, **kwargs)
        if uses_autocast:
            _enable_bf16_autocast(self.get_criterion(), self.device)
        self.divergence_detector = DivergenceDetector(self)
        # `best` and `num_runs`, which fairseq keeps as attributes of `should_stop_early`.
        self.early_stopping_state: dict[str, Any] = {}
        # The config of a command with --restore-file or --reset-*, stored in its checkpoints.
        self.launch_config: FlatConfig | None = None
        mark_layer_matrices(self.get_model(), self.get_criterion())
        self._release_validation_weights()
        self._is_large_model = is_large_model(self.get_model())
        if self._is_large_model:
            configure_allocator()
        self._release_freed_memory()

    def _release_freed_memory(self) -> None:
        if self._is_large_model:
            trim_heap()

    def _release_validation_weights(self) -> None:
        """Free the weights that validation has packed for search, which an update makes stale."""
        generator = getattr(self.task, "sequence_generator", None)
        if isinstance(generator, SearchGenerator):
            generator.release_weights()

    def train_step(self, samples: list[dict], *args: Any, **kwargs: Any) -> dict | None:
        """Make one update from `samples`, this rank's batches."""
        self._release_validation_weights()
        self._release_freed_memory()
        if self.data_parallel_world_size > 1 and not self.is_fsdp:
            # fairseq replaces an empty batch by a dummy, which zeroes the rank's sample size.
            samples = [batch for batch in samples if batch] or samples[:1]
        logged = super().train_step(SeededBatches(samples, self), *args, **kwargs)
        self.zero_grad()  # fairseq would keep the gradients in memory while it validates and saves.
        self._release_freed_memory()
        return logged

    def clip_grad_norm(self, clip_norm: float) -> torch.Tensor:
        """Release the memory of the activations before the optimizer's step, and clip."""
        self._release_freed_memory()
        return super().clip_grad_norm(clip_norm)

    def get_train_iterator(self, epoch: int, *args: Any, **kwargs: Any) -> EpochBatchIterator:
        """Return the iterator of `epoch`, over the batches that an uninterrupted run would have.

        fairseq builds its cached batches once, seeded by the epoch that the process starts in.
        """
        if epoch > 1 and kwargs.get("load_dataset") and not kwargs.get("disable_iterator_cache"):
            super().get_train_iterator(1, *args, **kwargs)
            kwargs["load_dataset"] = False
        return super().get_train_iterator(epoch, *args, **kwargs)

    def state_dict(self) -> State:
        """Return fairseq's state, with the early-stopping state and the vocabulary fingerprint."""
        state = super().state_dict()
        state["extra_state"]["patience"] = dict(self.early_stopping_state)
        if self.launch_config is not None:
            state["extra_state"][LAUNCH_CONFIG_KEY] = self.launch_config
        if isinstance(self.task, LanguageModelingTask):
            state[DICTIONARY_FINGERPRINT_KEY] = hash_dictionary(self.task.dictionary)
        if data_directory := getattr(self.task, "data_directory", None):
            state[FINGERPRINT_KEY] = dict(data_directory.compute_fingerprint())
            task_config = state["cfg"]["task"]
            # fairseq omits the languages that it inferred. A multilingual run has no one pair.
            if isinstance(task_config, dict) and not is_multilingual(self.task):
                task_config["source_lang"] = data_directory.source_lang
                task_config["target_lang"] = data_directory.target_lang
        if hasattr(self.task, "complete_checkpoint"):
            self.task.complete_checkpoint(state)
        return state

    def load_checkpoint(
        self, filename: str, reset_optimizer: bool = False, *args: Any, **kwargs: Any
    ) -> State | None:
        """Load `filename`, or raise UserError if its vocabulary, model or optimizer differs."""
        extra_state = self._load_checked_state(filename, reset_optimizer, *args, **kwargs)
        if self._is_large_model:
            gc.collect()  # Reference cycles still hold the loaded tensors.
        self._release_freed_memory()
        return extra_state

    def _load_checked_state(
        self, filename: str, reset_optimizer: bool, *args: Any, **kwargs: Any
    ) -> State | None:
        with ExitStack() as stack:
            data_directory = getattr(self.task, "data_directory", None)
            if data_directory and PathManager.isfile(filename):
                state = read_checkpoint(filename)
                if filename == self.cfg.checkpoint.finetune_from_model:
                    state = prepare_initial_state(state, self, filename)
                check_checkpoint(state, data_directory, filename, any_direction=reset_optimizer)
                stack.enter_context(
                    mock.patch.object(
                        checkpoint_utils, "load_checkpoint_to_cpu", return_value=state
                    )
                )
            try:
                return super().load_checkpoint(filename, reset_optimizer, *args, **kwargs)
            except Exception as error:
                if str(error).startswith("Cannot load model parameters"):
                    raise UserError(
                        f"{filename} holds a model of another shape: pass the architecture that "
                        "it was trained with, or start a new run in another --save-dir"
                    ) from error
                if "please reset the optimizer" in str(error):
                    raise UserError(f"{filename}: {error}") from error
                raise


def is_multilingual(task: FairseqTask) -> bool:
    """Return whether `task` trains on several directions."""
    return len(getattr(task, "directories", ())) > 1


def allocate_trainer(cls: type, *args: Any, **kwargs: Any) -> Trainer:
    """Serve as `__new__` of fairseq's `Trainer`, so that constructing it constructs `Trainer`.

    fairseq has no registry of trainers. Another subclass `cls` gets `Trainer` as a base class.
    """
    if cls is FairseqTrainer:
        cls = Trainer
    elif not issubclass(cls, Trainer):
        cls = type(cls.__name__, (cls, Trainer), {})
    return object.__new__(cls)


class SeededBatches(list):
    """One rank's batches of one update. Iteration seeds torch, numpy and Python for each batch.

    fairseq seeds only torch, once per update, and gives every rank the same dropout masks. With a
    seed per batch there is no generator state to restore, and an update is the same whether its
    batches are spread over ranks or accumulated by --update-freq.
    """

    SEED_STRIDE = 100_000_007  # more than the number of updates of any run

    def __init__(self, batches: list[dict], trainer: Trainer) -> None:
        super().__init__(list.__iter__(batches))
        self.seed = trainer.cfg.common.seed + trainer.get_num_updates()
        self.rank = trainer.data_parallel_rank
        self.world_size = trainer.data_parallel_world_size

    def __iter__(self) -> Iterator[dict]:
        for index, batch in enumerate(super().__iter__()):
            seed = (self.seed + self.SEED_STRIDE * (index * self.world_size + self.rank)) % 2**32
            utils.set_torch_seed(seed)
            np.random.seed(seed)
            random.seed(seed)
            yield batch


def _enable_bf16_autocast(criterion: FairseqCriterion, device: torch.device) -> None:
    """Autocast the criterion in training, as `train_step` disables an enclosing autocast."""
    if supports_bfloat16(device):
        criterion.forward = functools.partial(_run_in_bf16, criterion, criterion.forward, device)
    else:
        logger.warning("--bf16: this processor has no fast bfloat16, so float32 is used")


def _run_in_bf16(
    criterion: FairseqCriterion, forward: Callable, device: torch.device, *args: Any, **kwargs: Any
) -> Any:
    with torch.autocast(device.type, torch.bfloat16, enabled=criterion.training):
        return forward(*args, **kwargs)
