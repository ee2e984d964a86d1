"""Tasks. Importing a module registers its task with fairseq."""

from fairseq_ext.tasks import translation

__all__ = ["translation"]
