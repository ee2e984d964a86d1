from dataclasses import dataclass

from fairseq_ext.search.strategies import BeamSearch, register_search_strategy


@register_search_strategy("beam_threshold")
@dataclass
class ThresholdBeamSearch(BeamSearch):
    """Beam search without the tokens that are over `threshold` less log-probable than the best."""

    threshold: float = 2.0

    def select_candidates(self, step, next_token):
        scores, tokens = step.score_continuations(next_token, self.beam_size + 1)
        is_pruned = scores < scores.amax(dim=2, keepdim=True) - self.threshold
        return self.select_best(scores.masked_fill(is_pruned, -float("inf")), tokens)
