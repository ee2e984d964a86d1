"""A run directory holds one run, and a sweep trains each run in one directory.

Whether two commands are the same run is always decided by `diff_configs`.
"""

import logging
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from fairseq_ext.checkpoints import LAUNCH_CONFIG_KEY, read_checkpoint
from fairseq_ext.config.command import LOG_DATE_FORMAT, LOG_FORMAT
from fairseq_ext.config.hydra_loader import MAX_JOB_NAME_LENGTH
from fairseq_ext.config.schema import get_optional_keys, to_hydra_config
from fairseq_ext.errors import UserError
from fairseq_ext.run_config import (
    RUN_CONFIG_FILE,
    FlatConfig,
    is_disabled,
    is_fixed_key,
    parse_run_config,
    read_run_config,
    serialize_value,
)
from fairseq_ext.training.checkpointing import LAST_CHECKPOINT, get_checkpoint_path
from fairseq_ext.training.console import is_hydra_run, is_sweep_job
from fairseq_ext.training.metrics_log import describe_data, read_last_start
from fairseq_ext.training.trainer import Trainer
from fairseq_ext.utils.atomic_io import hold_lock, remove_partial_files, write_atomically

logger = logging.getLogger(__name__)

ConfigDiff = dict[str, tuple[Any, Any]]  # the recorded value and the current one, by dotted key

LOG_FILE = "train.log"

# The options that make a command start from something else than its own last checkpoint.
_RESTORE_DEFAULTS: dict[str, Any] = {
    "restore_file": LAST_CHECKPOINT,
    **{f"reset_{part}": False for part in ("optimizer", "lr_scheduler", "meters", "dataloader")},
}
_RESTORE_KEYS = {f"checkpoint.{name}" for name in _RESTORE_DEFAULTS}
# A change of one of these keys makes the restore options apply again.
_COMPONENT_KEY = re.compile(r"optimization\.lr|(task|model|criterion|optimizer|lr_scheduler)\..*")
_MAX_REPORTED_CHANGES = 5


class _LogFileHandler(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Ignore a write error. The next save reports a full disk once."""


@contextmanager
def open_run_directory(directory: Path) -> Iterator[None]:
    """Lock `directory`, delete a killed run's partial files, and copy the log to train.log."""
    with hold_lock(directory / ".lock", directory, "--save-dir"):
        remove_partial_files(directory)
        handler = _LogFileHandler(directory / LOG_FILE, encoding="utf-8")
        handler.setFormatter(logging.Formatter(LOG_FORMAT, LOG_DATE_FORMAT))
        logging.getLogger().addHandler(handler)
        try:
            yield
        except UserError as error:
            # A sweep prints only the first error, so each job's own log records why it stopped.
            record = logging.LogRecord(__name__, logging.ERROR, __file__, 0, str(error), None, None)
            handler.handle(record)
            raise
        finally:
            logging.getLogger().removeHandler(handler)
            with suppress(OSError):
                handler.close()


def diff_configs(recorded: FlatConfig, current: FlatConfig) -> ConfigDiff:
    """Return the keys whose values differ. An empty `recorded` matches any config.

    A key that only one side has belongs to another version of the package and is ignored, unless
    it is a flag without a default, which is present only when it is set.
    """
    keys = (recorded.keys() & current.keys()) | get_optional_keys(current) if recorded else ()
    pairs = {key: (recorded.get(key), current.get(key)) for key in sorted(keys)}
    return {key: pair for key, pair in pairs.items() if not _is_same_value(*pair)}


def _is_same_value(old: Any, new: Any) -> bool:
    if serialize_value(old) == serialize_value(new) or (is_disabled(old) and is_disabled(new)):
        return True
    with suppress(OSError, ValueError):  # They may be two paths of one file.
        return isinstance(old, str) and isinstance(new, str) and Path(old).samefile(new)
    return False


def _diff_fixed_keys(recorded: FlatConfig, current: FlatConfig) -> ConfigDiff:
    """Return the part of `diff_configs` that makes `current` another run."""
    diff = diff_configs(recorded, current)
    if diff.get("lr_scheduler.total_num_update") == diff.get("optimization.max_update"):
        diff.pop("lr_scheduler.total_num_update", None)  # It follows the stopping rule.
    return {key: pair for key, pair in diff.items() if is_fixed_key(key)}


def _dump_config(cfg: DictConfig) -> str:
    return OmegaConf.to_yaml(to_hydra_config(cfg))


class RunGuard:
    """Decides whether a command resumes its run directory, restarts in it, or is rejected.

    --restore-file and --reset-* apply once. If the same command wrote the last checkpoint, the
    constructor removes them from `cfg`, as they would restart the run on top of its own progress.
    """

    def __init__(self, cfg: DictConfig) -> None:
        checkpoint = cfg.checkpoint
        self.directory = Path(checkpoint.save_dir)
        self.last_path = get_checkpoint_path(checkpoint, "last")
        self.yaml = _dump_config(cfg)  # Building the trainer changes some values of `cfg`.
        self.config = parse_run_config(self.yaml) or {}

        has_options = any(checkpoint[name] != value for name, value in _RESTORE_DEFAULTS.items())
        names_last = checkpoint.restore_file != LAST_CHECKPOINT and (
            Path(checkpoint.restore_file).resolve() == (self.directory / LAST_CHECKPOINT).resolve()
        )
        is_repeated = has_options and self._has_written_last_checkpoint()
        self.launch_config = self.config if has_options else None
        self.allows_changes = names_last or (has_options and not is_repeated)
        if is_repeated:
            logger.info(
                "this command wrote %s, so it resumes; delete it to restart", self.last_path
            )
            for name, value in _RESTORE_DEFAULTS.items():
                checkpoint[name] = value

    def _has_written_last_checkpoint(self) -> bool:
        try:
            recorded = read_checkpoint(self.last_path)["extra_state"].get(LAUNCH_CONFIG_KEY)
        except UserError:  # An unreadable checkpoint is a reason to restore another one.
            return False
        if recorded is None or diff_configs(recorded, self.config).keys() & _RESTORE_KEYS:
            return False
        return not any(map(_COMPONENT_KEY.fullmatch, _diff_fixed_keys(recorded, self.config)))

    def write_config(self) -> None:
        with write_atomically(self.directory / RUN_CONFIG_FILE) as file:
            file.write(self.yaml.encode())

    def check_same_run(self, trainer: Trainer) -> None:
        """Raise UserError if the directory holds another run, which fairseq would resume."""
        if self.allows_changes or not self.last_path.exists():
            return
        changes = _describe_changes(self._diff_run(trainer))
        if not changes:
            return
        if len(changes) > _MAX_REPORTED_CHANGES:
            changes[_MAX_REPORTED_CHANGES:] = [f"and {len(changes) - _MAX_REPORTED_CHANGES} more"]
        save, finetune, restore = "--save-dir", "--finetune-from-model ", "--restore-file "
        if is_hydra_run():
            save = "checkpoint.save_dir"
            finetune, restore = "checkpoint.finetune_from_model=", "checkpoint.restore_file="
        path = shlex.quote(str(self.directory / LAST_CHECKPOINT))
        raise UserError(
            f"{self.directory} holds another run: {', '.join(changes)}. Choose another {save} "
            f"(with {finetune}FILE to start from a checkpoint), or add {restore}{path} to resume "
            "with the changed config"
        )

    def _diff_run(self, trainer: Trainer) -> ConfigDiff:
        """Compare the config and the data with the directory's, which plain fairseq omits."""
        recorded = read_run_config(self.directory)
        diff = _diff_fixed_keys(recorded, self.config)
        diff.pop("task.data", None)  # Only the content counts.
        start = read_last_start(self.directory)
        if not (recorded and start):
            return diff
        old_data, new_data = start["data"], describe_data(trainer)
        if any(old_data[key] != new_data[key] for key in ("vocabulary", "languages")):
            return {}  # Loading rejects the checkpoint for that, whatever the flags.
        diff.pop("task.source_lang", None)
        diff.pop("task.target_lang", None)
        if old_data["fingerprint"] != new_data["fingerprint"]:
            format_data = "{path} ({fingerprint})".format_map
            diff["data"] = format_data(old_data), format_data(new_data)
        # N processes make the same updates as one process that accumulates N batches.
        old_counts, new_counts = diff.get("optimization.update_freq", ((), ()))
        old_totals = [count * start["processes"] for count in old_counts]
        if old_totals == [count * trainer.data_parallel_world_size for count in new_counts]:
            diff.pop("optimization.update_freq", None)
        return diff


def _describe_changes(diff: ConfigDiff) -> list[str]:
    """Describe each change once: first the data and the components, which explain the others."""
    descriptions: dict[tuple[str, str], str] = {}
    for key in sorted(diff, key=lambda k: (k != "data", "._" not in k, "optimization." not in k)):
        old, new = ("not set" if value is None else value for value in diff[key])
        identity = (
            key.split(".")[-1],
            serialize_value(diff[key]),
        )  # Several sections may copy one key.
        descriptions.setdefault(identity, f"{key} was {old} and is {new}")
    return list(descriptions.values())


def reuse_sweep_directory(cfg: DictConfig) -> None:
    """Point a sweep's job to the directory in which a sweep over other keys began the same run."""
    if not is_sweep_job():
        return
    sweep_directory = Path(HydraConfig.get().sweep.dir)
    job_directory = Path(cfg.checkpoint.save_dir)
    is_truncated = len(job_directory.name) > MAX_JOB_NAME_LENGTH  # and may omit a swept key
    if is_truncated or sweep_directory not in (job_directory, job_directory.parent):
        return
    current = parse_run_config(_dump_config(cfg)) or {}
    candidates = [job_directory, sweep_directory, *sorted(sweep_directory.glob("*=*"))]
    for directory in dict.fromkeys(candidates):
        recorded = read_run_config(directory)
        if not recorded or _diff_fixed_keys(recorded, current):
            continue
        swept_keys = {*re.findall(r"([\w.]+)=", f"{job_directory.name},{directory.name}")}
        swept_keys |= _RESTORE_KEYS
        if any({key, key.split(".")[0]} & swept_keys for key in diff_configs(recorded, current)):
            continue  # A swept key distinguishes the jobs, even if it is only a stopping rule.
        if directory != job_directory:
            logger.info("an earlier sweep began this job in %s, so it resumes there", directory)
            cfg.checkpoint.save_dir = str(directory)
        return
