"""Convert a published model, and write it as a model directory."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from fairseq import checkpoint_utils
from fairseq.models import ARCH_CONFIG_REGISTRY

import fairseq_ext.plugin  # noqa: F401
from fairseq_ext.checkpoints import FINGERPRINT_KEY, State, write_checkpoint
from fairseq_ext.corpus.folder import (
    JOINT_MODEL,
    SHARED_DICTIONARY,
    DataFolder,
    get_dictionary_path,
    get_separate_spm_path,
)
from fairseq_ext.corpus.manifest import Manifest, check_destination, stage_directory
from fairseq_ext.corpus.readers.options import ReaderOptions
from fairseq_ext.corpus.tokenizers import TOKENIZER_JSON, JsonTokenizer
from fairseq_ext.corpus.vocabulary import BOS, SPECIALS, write_dictionary
from fairseq_ext.errors import UserError
from fairseq_ext.export import generation
from fairseq_ext.export.model_directory import build_task_options
from fairseq_ext.importing.corpora import read_text_batches
from fairseq_ext.importing.directions import LanguageResolver
from fairseq_ext.importing.fairseq_checkpoint import import_fairseq_checkpoint
from fairseq_ext.importing.hub import PublishedModel
from fairseq_ext.importing.options import ImportOptions
from fairseq_ext.importing.tokenizer_adapters import ConvertedTokenizer, convert_tokenizer
from fairseq_ext.importing.vocabulary_editing import (
    Vocabularies,
    extend_vocabularies,
    get_tokenizer,
    trim_vocabularies,
)
from fairseq_ext.inference.model_files import MODEL_FILE
from fairseq_ext.models.pretrained.families import BART
from fairseq_ext.models.pretrained.weights import (
    OUTPUT_BIAS,
    OUTPUT_WEIGHT,
    Weights,
    import_weights,
    infer_embedding_options,
)
from fairseq_ext.models.vocabulary_growth import extend_weights, map_rows

# The bias of <s> where the original has no such row. It removes the row from the softmax, and is
# small enough for half precision and label smoothing.
_ABSENT_ROW_BIAS = -100.0


def import_model(options: ImportOptions, reader: ReaderOptions) -> str:
    """Write --destdir atomically, and return a one-line description of the model.

    Args:
        options: The flags of the command.
        reader: How to read the corpora of --trim-vocab and --extend-vocab.
    """
    path = Path(options.model).expanduser()
    input_paths = [path] if path.exists() else []
    check_destination(options.destdir, "export", options.overwrite, input_paths=input_paths)
    if path.is_file() and (path.parent / "config.json").is_file() and path.suffix != ".pt":
        raise UserError(f"{path} is one file of a model; name its directory, {path.parent}")
    if path.is_file() or path.suffix == ".pt":
        return import_fairseq_checkpoint(path, options)

    published = PublishedModel(options.model)
    model_options = published.family.import_config(published.config.to_dict())
    tokenizer = convert_tokenizer(published)
    resolver = LanguageResolver(published, tokenizer, options)
    related_tokens = _find_related_tokens(tokenizer, resolver, options.related_lang)
    vocabularies = _edit_vocabularies(tokenizer, resolver, options, reader)

    generation_config = published.load_generation_config()
    weights = import_weights(published.family, published.load_weights())
    weights = _rearrange_rows(weights, tokenizer, vocabularies, related_tokens)
    model_options |= infer_embedding_options(weights)
    model_options["start_symbol"] = _find_start_symbol(published, tokenizer, resolver)
    manifest = _build_manifest(published, tokenizer, resolver, vocabularies)
    settings = generation.import_settings(
        generation_config,
        model_options["max_target_positions"],
        len(manifest.template.target_prefix),
    )
    if keys := generation.list_unsupported_keys(generation_config):
        print(f"Ignoring the generation settings {', '.join(keys)}", file=sys.stderr)

    with stage_directory(options.destdir, "export", options.overwrite) as staging:
        _write_vocabularies(staging, vocabularies, manifest)
        manifest.write(staging)
        generation.write_settings(staging, settings)
        state = _build_checkpoint(model_options, weights, DataFolder.open(staging))
        write_checkpoint(state, staging / MODEL_FILE)
        manifest.record_files(staging)
    parameter_count = sum({w.data_ptr(): w.numel() for w in weights.values()}.values())
    direction = f"{manifest.source_lang} to {manifest.target_lang}"
    if len(manifest.pairs) != 1:
        direction = "several directions, which -s and -t select"
    return (
        f"{published.family.name}, {parameter_count / 1e6:,.1f}M parameters, "
        f"{len(vocabularies[1]):,} target symbols (originally {len(tokenizer.target_rows):,}), "
        f"{direction}"
    )


def _find_related_tokens(
    tokenizer: ConvertedTokenizer, resolver: LanguageResolver, related_lang: str | None
) -> dict[str, list[str]]:
    """Return the original language tokens that initialize each new one."""
    old_tokens = list(tokenizer.language_tokens.values())
    new_tokens = set(resolver.language_tokens.values()).difference(old_tokens)
    if related_lang is None:
        return dict.fromkeys(new_tokens, old_tokens)
    if not new_tokens:
        raise UserError("--related-lang has no effect, as no language token is new; leave it out")
    code = resolver.resolve(related_lang)
    if code is None:
        raise UserError(f"--related-lang {related_lang} is not one of the model's languages")
    return {token: [tokenizer.language_tokens[code]] for token in new_tokens}


def _edit_vocabularies(
    tokenizer: ConvertedTokenizer,
    resolver: LanguageResolver,
    options: ImportOptions,
    reader: ReaderOptions,
) -> Vocabularies:
    """Apply --extend-vocab, and then --trim-vocab, which keeps what both sets of corpora need."""
    vocabularies = tokenizer.source, tokenizer.target
    extension_corpora = options.extend_vocab or []
    trimming_corpora = options.trim_vocab or []
    if "-" in extension_corpora and trimming_corpora:
        raise UserError(
            "--trim-vocab reads the corpora of --extend-vocab again; name a file, not -"
        )
    if extension_corpora or trimming_corpora:
        resolver.require_named_languages()
    langs = (
        options.source_langs or resolver.source_langs,
        options.target_langs or resolver.target_langs,
    )
    if extension_corpora:
        vocabularies = extend_vocabularies(
            vocabularies,
            read_text_batches(extension_corpora, langs, reader),
            list(resolver.language_tokens.values()),
            options.max_new_subwords,
        )
    if trimming_corpora:
        batches = (
            batch
            for corpora in (trimming_corpora, extension_corpora)
            for batch in read_text_batches(corpora, langs, reader)
        )
        vocabularies = trim_vocabularies(vocabularies, batches)
    return vocabularies


def _rearrange_rows(
    weights: Weights,
    tokenizer: ConvertedTokenizer,
    vocabularies: Vocabularies,
    related_tokens: dict[str, list[str]],
) -> Weights:
    """Return the original `weights` with one row for each symbol of `vocabularies`."""
    original_rows: Sequence[list[str]] = tokenizer.source_rows, tokenizer.target_rows
    row_maps = [
        map_rows(rows, vocabulary.symbols, related_tokens, vocabulary.reserved_symbols)
        for rows, vocabulary in zip(original_rows, vocabularies, strict=True)
    ]
    weights = extend_weights(weights, *row_maps)
    if SPECIALS[BOS] not in tokenizer.target_rows:
        bias = weights.setdefault(OUTPUT_BIAS, torch.zeros(len(weights[OUTPUT_WEIGHT])))
        bias[BOS] = _ABSENT_ROW_BIAS
    return weights


def _find_start_symbol(
    published: PublishedModel, tokenizer: ConvertedTokenizer, resolver: LanguageResolver
) -> str | None:
    """Return the decoder's first input symbol, or None if it is EOS."""
    if tokenizer.adapter.starts_with_language:
        return resolver.language_tokens[resolver.pairs[0][1]]
    start_id = published.config.decoder_start_token_id
    if start_id is None or tokenizer.target_rows[start_id] == "</s>":
        return None
    return tokenizer.target_rows[start_id]


def _build_manifest(
    published: PublishedModel,
    tokenizer: ConvertedTokenizer,
    resolver: LanguageResolver,
    vocabularies: Vocabularies,
) -> Manifest:
    manifest = resolver.build_manifest()
    reserved = vocabularies[0].reserved_symbols | vocabularies[1].reserved_symbols
    manifest.reserved_symbols = sorted(reserved.difference(manifest.language_tokens.values()))
    manifest.multi_sentence_lines = published.family is BART  # The others translate sentences.
    rows = tokenizer.target_rows
    manifest.origin = {
        "tokenizer_config": tokenizer.config,
        "special_ids": {symbol: rows.index(symbol) for symbol in SPECIALS if symbol in rows},
    }
    return manifest


def _write_vocabularies(directory: Path, vocabularies: Vocabularies, manifest: Manifest) -> None:
    source, target = vocabularies
    if source.symbols == target.symbols:
        write_dictionary(directory / SHARED_DICTIONARY, target, [0] * len(target))
    else:
        for lang, vocabulary in (manifest.source_lang, source), (manifest.target_lang, target):
            path = get_dictionary_path(directory, lang)
            write_dictionary(path, vocabulary, [0] * len(vocabulary))
    source_tokenizer, target_tokenizer = map(get_tokenizer, vocabularies)
    name = TOKENIZER_JSON if isinstance(target_tokenizer, JsonTokenizer) else JOINT_MODEL
    (directory / name).write_bytes(target_tokenizer.model)
    if source_tokenizer.model != target_tokenizer.model:
        get_separate_spm_path(directory, manifest.source_lang).write_bytes(source_tokenizer.model)


def _build_checkpoint(
    model_options: dict[str, Any], weights: Weights, directory: DataFolder
) -> State:
    """Return a checkpoint of --arch transformer that has had no update."""
    task_options = build_task_options(directory)
    args = Namespace(arch="transformer", task="translation", **model_options, **task_options)
    ARCH_CONFIG_REGISTRY["transformer"](args)
    history = {
        "criterion_name": "CrossEntropyCriterion",
        "optimizer_name": "FairseqAdam",
        "lr_scheduler_state": {},
        "num_updates": 0,
    }
    return {
        "args": None,
        "cfg": checkpoint_utils.convert_namespace_to_omegaconf(args),  # patched to be silent
        "model": weights,
        "criterion": None,
        "optimizer_history": [history],
        "extra_state": {"train_iterator": {"epoch": 1, "iterations_in_epoch": 0}},
        FINGERPRINT_KEY: directory.compute_fingerprint(),
    }
