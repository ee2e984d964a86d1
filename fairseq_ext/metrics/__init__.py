"""Quality, diversity and significance of translations. Nothing here imports torch."""

from fairseq_ext.metrics.quality import pairwise_bleu, pairwise_chrf
from fairseq_ext.metrics.scorer import Scorer, Scores
from fairseq_ext.metrics.tokenizers import select_tokenizer

__all__ = ["Scorer", "Scores", "pairwise_bleu", "pairwise_chrf", "select_tokenizer"]
