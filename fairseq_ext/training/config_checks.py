"""Reject training configs that fairseq reports with a traceback, after an epoch, or never."""

from pathlib import Path

from fairseq.logging import progress_bar
from omegaconf import DictConfig

from fairseq_ext.errors import UserError
from fairseq_ext.training.checkpointing import LAST_CHECKPOINT, get_checkpoint_path
from fairseq_ext.training.selection_metric import configure_selection_metric


def check_training_config(cfg: DictConfig, task_class: type | None) -> None:
    """Raise UserError if the run that `cfg` describes cannot train correctly.

    This also sets the options that --best-checkpoint-metric implies.
    """
    if cfg.dataset.max_tokens is None and cfg.dataset.batch_size is None:
        raise UserError("no batch size: pass --max-tokens N or --batch-size N")
    if cfg.dataset.max_tokens is None and getattr(cfg.task, "num_batch_buckets", None):
        raise UserError("--num-batch-buckets needs --max-tokens N")
    if cfg.optimizer is None:
        raise UserError("no optimizer: pass one, such as --optimizer adam")
    if getattr(cfg.lr_scheduler, "total_num_update", None) == 0:
        raise UserError(
            "this schedule lowers the learning rate until the last update: set --max-update "
            "(with Hydra, optimization.max_update), or choose the `fixed` scheduler"
        )
    if cfg.checkpoint.write_checkpoints_asynchronously:
        raise UserError("--write-checkpoints-asynchronously loses checkpoint_last.pt: leave it out")
    if cfg.common.tensorboard_logdir and progress_bar.SummaryWriter is None:
        raise UserError("--tensorboard-logdir needs TensorBoard; run: pip install tensorboard")
    _check_initial_checkpoint(cfg)
    configure_selection_metric(cfg)
    # A user's own task may apply the sampling.
    is_builtin = task_class and task_class.__module__.split(".")[0] in ("fairseq", "fairseq_ext")
    if is_builtin and getattr(cfg.get("bpe"), "sentencepiece_enable_sampling", False):
        raise UserError(
            "--sentencepiece-enable-sampling has no effect in training, which reads text that is "
            "already tokenized: leave it out"
        )


def _check_initial_checkpoint(cfg: DictConfig) -> None:
    """Reject a missing --restore-file, for which fairseq would train a new model."""
    checkpoint = cfg.checkpoint
    last_path = get_checkpoint_path(checkpoint, "last")
    if checkpoint.restore_file != LAST_CHECKPOINT:
        flag = "--restore-file"
        path = Path(checkpoint.restore_file.replace(".pt", f"{checkpoint.checkpoint_suffix}.pt"))
    elif checkpoint.finetune_from_model and not last_path.exists():
        flag = "--finetune-from-model"
        path = Path(checkpoint.finetune_from_model)
    else:
        return
    is_last = path.resolve() == last_path.resolve()
    if not (path.is_file() or is_last or cfg.distributed_training.use_sharded_state):
        raise UserError(f"{flag} {path}: no such checkpoint file")
