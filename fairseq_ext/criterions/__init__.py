"""Losses. Importing a module registers its criterion with fairseq."""

from fairseq_ext.criterions import cross_entropy, decayed_cross_entropy, rdrop

__all__ = ["cross_entropy", "decayed_cross_entropy", "rdrop"]
