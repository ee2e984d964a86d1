"""The engine for a model that was exported with --format ctranslate2. It imports no torch."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import repeat
from typing import Any

import numpy as np

from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.corpus.manifest import compute_digest
from fairseq_ext.corpus.vocabulary import PAD, SPECIALS
from fairseq_ext.errors import UserError
from fairseq_ext.flags import format_flag
from fairseq_ext.inference.engine import DecodedSequence, Engine
from fairseq_ext.inference.model_files import CTRANSLATE2_MODEL_FILE
from fairseq_ext.search.options import SearchOptions
from fairseq_ext.utils.text_io import read_chunks

SUPPORTED_OPTIONS = {
    *("beam", "nbest", "lenpen", "unnormalized", "no_repeat_ngram_size", "seed"),
    *("min_len", "min_len_a", "max_len_a", "max_len_b"),
}
_DEFAULT_MAX_POSITIONS = 1024, 1024  # fairseq's, for an export that does not record its own
_BATCH_HYPOTHESES = 320


class CTranslate2Engine(Engine):
    """The CTranslate2 model in `data_directory`, on `device` or by default on any GPU."""

    def __init__(self, data_directory: DataFolder, device: object = None) -> None:
        path = data_directory.path
        try:
            import ctranslate2
        except ImportError:
            raise UserError(
                f"{path} is a CTranslate2 export; run: pip install 'fairseq-ext[export]'"
            ) from None
        kind, _, index = str(device or "auto").partition(":")
        try:
            config = json.loads((path / "config.json").read_bytes())
            self._model = ctranslate2.Translator(str(path), kind, device_index=int(index or 0))
        except (OSError, RuntimeError, ValueError) as error:
            raise UserError(f"CTranslate2 cannot load {path} on {kind}: {error}") from None
        self.data_directory = data_directory
        self.pairs = data_directory.pairs
        self._adds_source_eos = config.get("add_source_eos", False)
        self._max_positions: Sequence[int] = config.get("max_positions", _DEFAULT_MAX_POSITIONS)

    def check_options(self, options: SearchOptions) -> None:
        flags = [
            format_flag(name)
            for name, value in asdict(options).items()
            if name not in SUPPORTED_OPTIONS and value != getattr(SearchOptions, name)
        ]
        if flags:
            raise UserError(
                f"a CTranslate2 export does not support {', '.join(flags)}; use plain beam search, "
                f"or the model that {self.data_directory.path} was exported from"
            )

    def get_max_source_length(self) -> int:
        return max(2, min(self._max_positions[0], self._max_positions[1] // 3))

    def get_max_source_positions(self) -> int:
        return self._max_positions[0]

    def compute_checksum(self) -> str:
        return compute_digest(read_chunks(self.data_directory.path / CTRANSLATE2_MODEL_FILE))

    def search(
        self,
        directory: DataFolder,
        sources: Sequence[Sequence[int]],
        options: SearchOptions,
        with_details: bool,
    ) -> list[list[DecodedSequence]]:
        max_positions = self._max_positions[1] - len(directory.target_prefix)
        # CTranslate2 takes one pair of length limits for each call.
        groups: dict[tuple[int, int], list[int]] = {}
        for index, source in enumerate(sources):
            text_length = len(source) - directory.source_template_length
            limits = options.compute_length_limits(text_length, max_positions)
            groups.setdefault(limits, []).append(index)
        results: list[list[DecodedSequence]] = [[] for _ in sources]
        for limits, indices in groups.items():
            group = [sources[index] for index in indices]
            nbest_lists = self._search_group(directory, group, options, limits, with_details)
            for index, nbest in zip(indices, nbest_lists, strict=True):
                results[index] = nbest + nbest[-1:] * (options.nbest - len(nbest))
        return results

    def _search_group(
        self,
        directory: DataFolder,
        sources: Sequence[Sequence[int]],
        options: SearchOptions,
        limits: tuple[int, int],
        with_details: bool,
    ) -> list[list[DecodedSequence]]:
        """Translate `sources`, which share the minimum and maximum output length `limits`."""
        source_symbols = directory.source.symbols
        rows = [
            [source_symbols[i] for i in (ids[:-1] if self._adds_source_eos else ids)]
            for ids in sources
        ]
        prefix = [directory.target.symbols[i] for i in directory.target_prefix]
        min_length, max_length = limits
        outputs = self._model.translate_batch(
            rows,
            [prefix] * len(rows) if prefix else None,
            max_batch_size=max(1, _BATCH_HYPOTHESES // options.beam_size),
            max_input_length=0,
            beam_size=options.beam_size,
            num_hypotheses=options.nbest,
            length_penalty=options.length_exponent,
            no_repeat_ngram_size=options.no_repeat_ngram_size,
            min_decoding_length=len(prefix) + min_length,
            max_decoding_length=len(prefix) + max(max_length, 1),
            suppress_sequences=[[SPECIALS[PAD]]],
            return_scores=True,
        )
        traces = self._trace_hypotheses(rows, outputs, len(prefix)) if with_details else repeat(())
        vocabulary = directory.target
        special_ids = vocabulary.reserved_ids | {name: i for i, name in enumerate(SPECIALS)}

        def convert_hypothesis(symbols: list[str], score: float) -> DecodedSequence:
            symbols = symbols[len(prefix) :]
            tokens = [vocabulary.text_ids.get(symbol) or special_ids[symbol] for symbol in symbols]
            truncated = len(tokens) >= max_length
            text = vocabulary.decode(tokens)
            return DecodedSequence(text, tokens, score, truncated, *next(traces))

        return [
            list(map(convert_hypothesis, output.hypotheses, output.scores, strict=True))
            for output in outputs
        ]

    def _trace_hypotheses(
        self, rows: list[list[str]], outputs: list[Any], prefix_length: int
    ) -> Iterator[tuple[Any, ...]]:
        """Yield the `log_probs` and `attention` of each hypothesis in `outputs`, by forcing it.

        CTranslate2's beam search returns no token probabilities, and in version 4.9 the attention
        that it returns for a batch differs from that of each sentence alone.
        """
        sources = [row for row, output in zip(rows, outputs, strict=True) for _ in output.scores]
        targets = [hypothesis for output in outputs for hypothesis in output.hypotheses]
        batching = {"max_batch_size": _BATCH_HYPOTHESES, "max_input_length": 0}
        scored = self._model.score_batch(sources, targets, **batching)
        forced = self._model.translate_batch(
            sources,
            targets,
            beam_size=1,
            max_decoding_length=max(1, *map(len, targets)),
            return_attention=True,
            **batching,
        )
        for target, scores, output in zip(targets, scored, forced, strict=True):
            steps = slice(prefix_length, len(target))
            attention = output.attention[0][steps]
            yield scores.log_probs[steps], np.array(attention) if attention else None
