"""The metric that selects checkpoints and stops training: --best-checkpoint-metric."""

from fairseq.logging import metrics
from fairseq.trainer import Trainer
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from fairseq_ext.errors import UserError, format_suggestion
from fairseq_ext.metrics.validation import VALIDATION_METRICS, get_base_metric
from fairseq_ext.tasks.validation import ValidatingTask

MAXIMIZED_METRICS = *VALIDATION_METRICS, "accuracy"
MINIMIZED_METRICS = "loss", "nll_loss", "ppl", "reconstruction_nll"


def configure_selection_metric(cfg: DictConfig) -> None:
    """Enable the metric's computation in `cfg`, and set its direction if the metric is known."""
    if cfg.dataset.disable_validation:
        return
    metric = get_base_metric(cfg.checkpoint.best_checkpoint_metric)
    if metric in VALIDATION_METRICS and hasattr(cfg.task, "eval_bleu"):
        cfg.task.eval_bleu = True
    if metric in MAXIMIZED_METRICS:
        _set_direction(cfg, is_maximized=True)
    elif metric in MINIMIZED_METRICS and cfg.checkpoint.maximize_best_checkpoint_metric:
        # A Hydra config inherits the direction. The flag suggests a forgotten metric.
        if not HydraConfig.initialized():
            raise UserError(
                "--maximize-best-checkpoint-metric would keep the checkpoint with the highest "
                f"{metric} as the best: choose another --best-checkpoint-metric, or leave it out"
            )
        _set_direction(cfg, is_maximized=False)


def _set_direction(cfg: DictConfig, is_maximized: bool) -> None:
    """Set the direction in every section with a copy of it, such as the plateau scheduler's."""
    for section in cfg.values():
        if hasattr(section, "maximize_best_checkpoint_metric"):
            section.maximize_best_checkpoint_metric = is_maximized


def check_selection_metric(trainer: Trainer, epoch: int) -> None:
    """Raise UserError if validation does not report the metric. Call this before training.

    Any task or criterion may log a metric, so this validates batches until the metric appears.
    """
    cfg = trainer.cfg
    metric = cfg.checkpoint.best_checkpoint_metric
    if cfg.dataset.disable_validation or _is_always_reported(metric, trainer):
        return
    trainer.begin_valid_epoch(epoch)
    iterator = trainer.get_valid_iterator(cfg.dataset.valid_subset.split(",")[0])
    with metrics.aggregate(new_root=True) as meters:
        for batch in iterator.next_epoch_itr(shuffle=False, set_dataset_epoch=False):
            trainer.valid_step(batch)
            if metric in meters:
                return
    names = list(meters.get_smoothed_values())
    if isinstance(trainer.task, ValidatingTask) and not cfg.task.eval_bleu:
        names += VALIDATION_METRICS
    raise UserError(
        f"validation does not report --best-checkpoint-metric {metric}"
        f"{format_suggestion(metric, names)} (choose from {', '.join(names)})"
    )


def _is_always_reported(metric: str, trainer: Trainer) -> bool:
    """Return whether `metric` is known to be reported, without validating the untrained model."""
    if metric in ("loss", "num_updates"):
        return True
    if not getattr(trainer.cfg.task, "eval_bleu", False):
        return False
    is_builtin_task = type(trainer.task).__module__.startswith("fairseq_ext.")
    return metric == "bleu" or (metric in VALIDATION_METRICS and is_builtin_task)
