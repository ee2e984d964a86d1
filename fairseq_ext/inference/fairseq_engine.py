"""The engine for fairseq checkpoints, which runs this package's search on torch."""

from argparse import Namespace
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from itertools import batched
from typing import Any

import numpy as np
import torch
from fairseq import checkpoint_utils, utils
from fairseq.models import BaseFairseqModel

from fairseq_ext.checkpoints import read_checkpoint
from fairseq_ext.corpus.factors.factor_set import UserTags
from fairseq_ext.corpus.folder import DataFolder, list_languages
from fairseq_ext.corpus.manifest import Manifest, compute_digest
from fairseq_ext.corpus.pair_selection import Pair, match_pairs
from fairseq_ext.corpus.shortlist import load_shortlist
from fairseq_ext.corpus.vocabulary import EOS
from fairseq_ext.errors import UserError
from fairseq_ext.inference.engine import DecodedSequence, Engine
from fairseq_ext.inference.model_files import ModelFiles
from fairseq_ext.models.fast_path import find_replaced_method
from fairseq_ext.models.searcher import ModelSearcher, get_max_source_length
from fairseq_ext.search.beam_search import Hypothesis
from fairseq_ext.search.decoder import NO_ATTENTION_MESSAGE
from fairseq_ext.search.options import SearchOptions
from fairseq_ext.search.searcher import Precision
from fairseq_ext.tasks.fallback import has_incremental_decoders
from fairseq_ext.tasks.target_prefix import apply_template
from fairseq_ext.tasks.translation import TranslationTask
from fairseq_ext.user_directory import build_task

_TASK_BATCH_SIZE = 64


class FairseqEngine(Engine):
    """An ensemble of `models` for the directions `pairs`, and the `task` that built them."""

    def __init__(
        self, task: TranslationTask, models: Sequence[BaseFairseqModel], pairs: list[Pair]
    ) -> None:
        self.task = task
        self.models = models
        self.pairs = pairs
        self.data_directory = task.data_directory
        self._searchers: dict[Precision, ModelSearcher] = {}

    @classmethod
    def load(
        cls,
        files: ModelFiles,
        source_lang: str | None,
        target_lang: str | None,
        device: str | torch.device | None,
    ) -> FairseqEngine:
        """Load `files`. The other arguments are those of `Translator.load`."""
        states = list(map(read_checkpoint, files.checkpoints))
        task_cfg = states[0]["cfg"]["task"]
        manifest = Manifest.read(files.directory)
        pairs = []
        if manifest and (manifest.language_tokens or len(manifest.pairs) > 1):
            pairs = _list_trained_pairs(DataFolder.open(files.directory), task_cfg)
            source_lang, target_lang = pairs[0]
        elif not (source_lang or target_lang):
            langs = _get_stored_languages(task_cfg)
            if set(langs) <= set(list_languages(files.directory)):
                source_lang, target_lang = langs
        task = build_task(
            task_cfg, data=str(files.directory), source_lang=source_lang, target_lang=target_lang
        )
        device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        models = []
        for path, state in zip(files.checkpoints, states, strict=True):
            with torch.random.fork_rng(devices=[]):  # Building a model draws initial weights.
                (model,), _ = checkpoint_utils.load_model_ensemble(
                    [str(path)], task=task, state=state
                )
            models.append(model.to(device).eval())
        return cls(task, models, pairs or task.data_directory.pairs)

    @property
    def needs_task(self) -> bool:
        """Whether a custom task or decoder requires `generate_with_task` in place of `search`."""
        return (
            type(self.task) is not TranslationTask
            or bool(find_replaced_method(TranslationTask, [self.task]))
            or not has_incremental_decoders(self.models)
        )

    def get_searcher(self, options: SearchOptions | None = None) -> ModelSearcher:
        """Return the cached searcher of the models, in the precision that `options` request."""
        if not has_incremental_decoders(self.models):
            raise UserError("this needs a model whose decoder is a FairseqIncrementalDecoder")
        precision = Precision(options.bf16, options.int8) if options else Precision()
        if precision not in self._searchers:
            self._searchers[precision] = self.task.build_searcher(self.models, precision)
        return self._searchers[precision]

    def check_options(self, options: SearchOptions) -> None:
        if has_incremental_decoders(self.models):
            self.get_searcher(options).build_strategy(options)

    def get_max_source_length(self) -> int:
        return get_max_source_length(self.models)

    def get_max_source_positions(self) -> int:
        return min(model.max_positions()[0] for model in self.models)

    def compute_checksum(self) -> str:
        weights = (tensor for model in self.models for tensor in model.state_dict().values())
        return compute_digest(tensor.cpu().float().numpy().tobytes() for tensor in weights)

    def search(
        self,
        directory: DataFolder,
        sources: Sequence[Sequence[int]],
        options: SearchOptions,
        with_details: bool,
    ) -> list[list[DecodedSequence]]:
        searcher = apply_template(self.get_searcher(options), directory)
        shortlist = load_shortlist(directory) if options.shortlist else None
        try:
            nbest_lists = searcher(sources, options, None, with_details, shortlist=shortlist)
        except UserError as error:
            if str(error) != NO_ATTENTION_MESSAGE:
                raise
            nbest_lists = searcher(sources, options, shortlist=shortlist)
        limits = _list_limits(options, directory, map(len, sources), searcher.max_target_positions)

        def convert_hypothesis(hypothesis: Hypothesis, limit: int) -> DecodedSequence:
            tokens = hypothesis.tokens[:-1]
            text = directory.target.decode(tokens)
            log_probs = attention = None
            if with_details:
                log_probs = np.diff(hypothesis.cumulative_log_probs, prepend=0)[:-1].tolist()
            if hypothesis.attention is not None:
                attention = hypothesis.attention[:-1].cpu().numpy()
            truncated = len(tokens) >= limit
            return DecodedSequence(text, tokens, hypothesis.score, truncated, log_probs, attention)

        return [
            [convert_hypothesis(hypothesis, limit) for hypothesis in nbest[: options.nbest]]
            for nbest, limit in zip(nbest_lists, limits, strict=True)
        ]

    def generate_with_task(
        self, directory: DataFolder, sentences: list[str], tags: UserTags, options: SearchOptions
    ) -> list[list[DecodedSequence]]:
        """Return each sentence's n-best list from the task methods of fairseq-interactive."""
        task = self.task
        if directory is not task.data_directory:
            task.select_direction(directory)
        generator = task.build_generator(self.models, Namespace(**asdict(options)))
        bpe = task.build_bpe(None)
        task.cfg.split_sentences = False
        task.read_tags = lambda _: tags
        rows, lengths = task.get_interactive_tokens_and_lengths(sentences, bpe.encode)
        dataset = task.build_dataset_for_inference(rows, lengths)
        max_positions = min(model.max_decoder_positions() for model in self.models)
        max_positions -= len(directory.target_prefix)
        limits = _list_limits(options, directory, lengths, max_positions)

        def convert_entry(entry: dict[str, Any], limit: int) -> DecodedSequence:
            text = bpe.decode(task.tgt_dict.string(entry["tokens"]))
            ids = entry["tokens"].tolist()
            tokens = [token for token in ids if token != EOS]
            # A sentence that was divided has an EOS after each part.
            part_lengths = np.diff(np.flatnonzero(np.equal(ids, EOS)), prepend=-1) - 1
            truncated = bool((part_lengths >= limit).any())
            scores = entry.get("positional_scores", torch.empty(0))[: len(tokens)].tolist()
            is_aligned = len(scores) == len(tokens) and text == directory.target.decode(tokens)
            log_probs = scores if is_aligned else None
            return DecodedSequence(text, tokens, float(entry["score"]), truncated, log_probs)

        device = next(self.models[0].parameters()).device
        results: list[list[DecodedSequence]] = [[] for _ in sentences]
        for indices in batched(range(len(dataset)), _TASK_BATCH_SIZE, strict=False):
            sample = dataset.collater([dataset[index] for index in indices])
            sample = utils.apply_to_sample(lambda tensor: tensor.to(device), sample)
            with utils.set_torch_seed(options.seed + indices[0]):  # for fairseq's own sampling
                nbest_lists = task.inference_step(generator, self.models, sample)
            for index, entries in zip(sample["id"].tolist(), nbest_lists, strict=True):
                nbest = [convert_entry(entry, limits[index]) for entry in entries[: options.nbest]]
                results[index] = nbest + nbest[-1:] * (options.nbest - len(nbest))
        return results


def _get_stored_languages(task_cfg: Any) -> tuple[str | None, str | None]:
    return getattr(task_cfg, "source_lang", None), getattr(task_cfg, "target_lang", None)


def _list_trained_pairs(directory: DataFolder, task_cfg: Any) -> list[Pair]:
    """Return the directions of a multilingual `directory` that a checkpoint's task selected."""
    assert directory.manifest is not None
    if not directory.manifest.pairs:  # an imported model, for any two of its languages
        return directory.pairs
    source_lang, target_lang = _get_stored_languages(task_cfg)
    pairs = match_pairs(directory.pairs, source_lang, target_lang)
    if not pairs:  # The task may train on the reverse of the stored directions.
        reverses = [(target, source) for source, target in directory.pairs]
        pairs = match_pairs(reverses, source_lang, target_lang) or directory.pairs
    if getattr(task_cfg, "bidirectional_fraction", 0):
        pairs = list(dict.fromkeys([*pairs, *((target, source) for source, target in pairs)]))
    return pairs


def _list_limits(
    options: SearchOptions, directory: DataFolder, source_lengths: Iterable[int], max_positions: int
) -> list[int]:
    """Return, for each source, the number of tokens at which its translation is truncated."""
    text_lengths = [length - directory.source_template_length for length in source_lengths]
    if options.match_source_len:
        return [max_positions - 1] * len(text_lengths)
    return [options.compute_length_limits(length, max_positions)[1] for length in text_lengths]
