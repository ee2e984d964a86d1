"""Connect the trainer and its components to fairseq."""

from fairseq import checkpoint_utils
from fairseq.distributed import utils as distributed_utils
from fairseq.optim.adam import Adam
from fairseq.trainer import Trainer as FairseqTrainer

from fairseq_ext.optim.adam import step_fused_adam
from fairseq_ext.patches import checkpoints, distributed, training
from fairseq_ext.patches.patching import wrap
from fairseq_ext.training import checkpointing, entry_point, resume, trainer


def install_hooks() -> None:
    """Install the hooks that outlive a run. `entry_point.TrainingRun` installs the others."""
    checkpoints.install_hooks()
    distributed.install_hooks()
    training.install_hooks()
    FairseqTrainer.__new__ = staticmethod(trainer.allocate_trainer)
    wrap(distributed_utils, "call_main", entry_point.call_main)
    wrap(checkpoint_utils, "load_checkpoint", resume.load_checkpoint)
    wrap(checkpoint_utils, "save_checkpoint", checkpointing.save_checkpoint)
    wrap(Adam, "step", step_fused_adam)
