"""Write a model directory's vocabulary as a tokenizer of `transformers`."""

import re
from pathlib import Path
from typing import Any

lazy from transformers.models.m2m_100.tokenization_m2m_100 import FAIRSEQ_LANGUAGE_CODES

from fairseq_ext.corpus.folder import DataFolder, list_languages, list_vocabulary_files
from fairseq_ext.corpus.manifest import Manifest
from fairseq_ext.corpus.tokenizer_editing import set_json_tokens
from fairseq_ext.corpus.tokenizers import TOKENIZER_JSON, JsonTokenizer, SentencePieceTokenizer
from fairseq_ext.corpus.vocabulary import SPECIALS, Vocabulary
from fairseq_ext.export.transformers_library import import_transformers
from fairseq_ext.utils.atomic_io import write_json

# The symbol of an embedding row that the original tokenizer has no token for.
UNUSED_ROW_FORMAT = "<unused_row_{}>"
UNUSED_ROW = re.compile(UNUSED_ROW_FORMAT.format(r"\d+"))

MARIAN_TOKENIZER = "MarianTokenizer"
M2M_100_TOKENIZER = "M2M100Tokenizer"


def order_symbols(directory: DataFolder, vocabulary: Vocabulary) -> list[str]:
    """Return the symbols of `vocabulary` in the order of their ids in `transformers`.

    The special symbols of an imported model return to their original ids.
    """
    origin = _get_manifest(directory).origin
    special_ids = origin.get("special_ids") or {name: i for i, name in enumerate(SPECIALS)}
    symbols = vocabulary.symbols[len(SPECIALS) :]
    # M2M100Tokenizer numbers its own languages after vocab.json, so added symbols precede them.
    if language_tokens := _list_m2m_100_tokens(origin):
        symbols.sort(key=lambda symbol: (bool(UNUSED_ROW.match(symbol)), symbol in language_tokens))
    for symbol in sorted(special_ids, key=special_ids.__getitem__):
        symbols.insert(special_ids[symbol], symbol)
    return symbols


def write_tokenizer(
    directory: DataFolder,
    source_order: list[str],
    target_order: list[str],
    start_symbol: str,
    destination: Path,
) -> None:
    """Replace the vocabulary files in `destination` with those of a `transformers` tokenizer.

    Args:
        directory: The model directory, opened in the tokenizer's default direction.
        source_order: The source symbols, in the order of the exported ids.
        target_order: The target symbols, likewise.
        start_symbol: The decoder's first input, which for mBART-25 is the target language's token.
        destination: The directory to write.
    """
    for path in list_vocabulary_files(destination, list_languages(directory.path)):
        path.unlink()
    origin = _get_manifest(directory).origin
    config = {"tokenizer_class": MARIAN_TOKENIZER} | origin.get("tokenizer_config", {})
    if config["tokenizer_class"] == MARIAN_TOKENIZER:
        config |= _write_marian_files(directory, source_order, target_order, destination)
    elif config["tokenizer_class"] == M2M_100_TOKENIZER:
        config |= _write_m2m_100_files(directory, target_order, destination)
    else:
        config |= _write_json_files(directory, target_order, destination)
        if start_symbol not in SPECIALS:
            config["tgt_lang"] = start_symbol
    write_json(destination / "tokenizer_config.json", config)
    # Loading checks the files, and saving completes them with the class's special tokens.
    transformers = import_transformers("--format huggingface")
    tokenizer = getattr(transformers, config["tokenizer_class"]).from_pretrained(destination)
    if (destination / TOKENIZER_JSON).exists():
        tokenizer.save_pretrained(destination)


def _write_marian_files(
    directory: DataFolder, source_order: list[str], target_order: list[str], destination: Path
) -> dict[str, Any]:
    """Write the files of MarianTokenizer, whose users start the source with >>LANG<<."""
    language_tokens = _get_manifest(directory).language_tokens
    spellings = {
        token: f">>{lang}<<"
        for lang, token in language_tokens.items()
        if not token.startswith(">>")
    }
    is_separate = source_order != target_order
    orders = {"vocab.json": source_order}
    if is_separate:
        orders["target_vocab.json"] = target_order
    for name, order in orders.items():
        _write_token_ids(destination / name, [spellings.get(symbol, symbol) for symbol in order])
    _write_model(destination / "source.spm", directory.source)
    _write_model(destination / "target.spm", directory.target)
    return {
        "source_lang": directory.source_lang,
        "target_lang": directory.target_lang,
        "separate_vocabs": is_separate,
    }


def _write_m2m_100_files(
    directory: DataFolder, order: list[str], destination: Path
) -> dict[str, Any]:
    manifest = _get_manifest(directory)
    builtin_tokens = _list_m2m_100_tokens(manifest.origin)
    first_language_id = min(map(order.index, builtin_tokens))
    _write_token_ids(destination / "vocab.json", order[:first_language_id])
    _write_model(destination / "sentencepiece.bpe.model", directory.source)
    tokens = _get_direction_tokens(directory)
    return {key: token.strip("_") for key, token in tokens.items() if token in builtin_tokens}


def _write_json_files(directory: DataFolder, order: list[str], destination: Path) -> dict[str, Any]:
    tokenizer = directory.source.tokenizer
    assert isinstance(tokenizer, JsonTokenizer)
    tokens = list(map(tokenizer.to_token, order))
    (destination / TOKENIZER_JSON).write_bytes(set_json_tokens(tokenizer.model, tokens))
    manifest = _get_manifest(directory)
    if not manifest.language_tokens:
        return {}
    reserved = manifest.collect_reserved_symbols().difference([*SPECIALS, "<mask>"])
    special_tokens = [
        token for token in tokens if token in reserved and not UNUSED_ROW.match(token)
    ]
    return {"extra_special_tokens": special_tokens} | _get_direction_tokens(directory)


def _get_direction_tokens(directory: DataFolder) -> dict[str, str]:
    """Return the language tokens of the open direction, under the keys of the tokenizer config."""
    language_tokens = _get_manifest(directory).language_tokens
    langs = {"src_lang": directory.source_lang, "tgt_lang": directory.target_lang}
    return {key: language_tokens[lang] for key, lang in langs.items() if lang in language_tokens}


def _list_m2m_100_tokens(origin: dict[str, Any]) -> set[str]:
    """Return the language tokens that are built into the tokenizer, if it is M2M100Tokenizer."""
    config = origin.get("tokenizer_config", {})
    if config.get("tokenizer_class") != M2M_100_TOKENIZER:
        return set()
    return {f"__{code}__" for code in FAIRSEQ_LANGUAGE_CODES[config["language_codes"]]}


def _write_token_ids(path: Path, tokens: list[str]) -> None:
    write_json(path, {token: index for index, token in enumerate(tokens)})


def _write_model(path: Path, vocabulary: Vocabulary) -> None:
    assert isinstance(vocabulary.tokenizer, SentencePieceTokenizer)
    path.write_bytes(vocabulary.tokenizer.model)


def _get_manifest(directory: DataFolder) -> Manifest:
    assert directory.manifest is not None, "a model directory has a manifest"
    return directory.manifest
