"""Reinforcement learning. Importing this package registers its tasks with fairseq."""

from fairseq_ext.rl import dual_learning, tasks

__all__ = ["dual_learning", "tasks"]
