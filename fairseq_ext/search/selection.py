"""Selection of a sentence's n-best list from the hypotheses that its searches finish."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain

from fairseq_ext.search.beam_search import Hypothesis, SearchResults, sort_by_score
from fairseq_ext.search.mbr import select_texts
from fairseq_ext.search.options import SearchOptions
from fairseq_ext.search.strategies import BeamSearch

# Searches the batch under the given options, or only the rows that a second argument lists.
SearchFunction = Callable[..., SearchResults]
Detokenizer = Callable[[Sequence[int]], str]

_RESAMPLING_ROUNDS = 3
_MBR_TEMPERATURE = 0.9  # tuned on validation data


def select_nbest(
    search: SearchFunction, detokenize: Detokenizer, options: SearchOptions, strategy: BeamSearch
) -> list[list[Hypothesis]]:
    """Run the searches that `options` require, and return each sentence's hypotheses."""
    if options.diverse_mbr:
        return _select_by_mbr(search, detokenize, options)
    if options.distinct:
        return _select_distinct(search, detokenize, options, strategy.is_random)
    count = 1 if strategy.keeps_best_per_search else None
    return [sort_by_score(h for beam in beams for h in beam[:count]) for beams in search(options)]


def _select_distinct(
    search: SearchFunction, detokenize: Detokenizer, options: SearchOptions, is_random: bool
) -> list[list[Hypothesis]]:
    """Take each search's best unused text. Other seeds, then a wide beam, complete the list."""
    rounds = range(1, _RESAMPLING_ROUNDS + 1) if is_random else ()
    retries = [replace(options, seed=options.seed + (n << 32)) for n in rounds]
    retries.append(options.as_beam_search(beam=3 * options.beam_size))

    # Keyed by text, because different token sequences can have the same text.
    def extend(selected: dict[str, Hypothesis], beams: list[list[Hypothesis]]) -> None:
        queues = [((detokenize(h.tokens), h) for h in beam) for beam in beams]
        for queue in queues * options.nbest:
            text, hypothesis = next((item for item in queue if item[0] not in selected), ("", None))
            if hypothesis and len(selected) < options.nbest:
                selected[text] = hypothesis

    results = search(options)
    selections: list[dict[str, Hypothesis]] = [{} for _ in results]
    for selected, beams in zip(selections, results, strict=True):
        extend(selected, beams)
    for retry in retries:
        if rows := [i for i, selected in enumerate(selections) if len(selected) < options.nbest]:
            for row, beams in zip(rows, search(retry, rows), strict=True):
                extend(selections[row], beams)
    return [sort_by_score(selected.values()) for selected in selections]


def _select_by_mbr(
    search: SearchFunction, detokenize: Detokenizer, options: SearchOptions
) -> list[list[Hypothesis]]:
    """Select from a pool of a wide beam and samples, which are also the pseudo-references."""
    size = 2 * options.beam_size
    beams = search(options.as_beam_search(beam=size, nbest=size, temperature=options.temperature))
    temperature = _MBR_TEMPERATURE * options.temperature
    count = options.diverse_mbr_samples
    samples = search(options.as_beam_search(sampling=True, nbest=count, temperature=temperature))
    selections = []
    for sentence_beams, sentence_samples in zip(beams, samples, strict=True):
        pool = list(chain(*sentence_beams, *sentence_samples))
        texts = [detokenize(hypothesis.tokens) for hypothesis in pool]
        indices = select_texts(texts, options.nbest, options.diverse_mbr_lambda)
        selections.append([pool[index] for index in indices])
    return selections
