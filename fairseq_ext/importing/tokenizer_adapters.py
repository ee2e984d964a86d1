"""Convert each supported tokenizer class of `transformers` to vocabularies and a template."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fairseq_ext.corpus.manifest import SOURCE_PLACEHOLDER, TARGET_PLACEHOLDER, Template
from fairseq_ext.corpus.tokenizer_editing import set_json_tokens
from fairseq_ext.corpus.tokenizers import JsonTokenizer, SentencePieceTokenizer, SubwordTokenizer
from fairseq_ext.corpus.vocabulary import SPECIALS, Vocabulary
from fairseq_ext.errors import UserError
from fairseq_ext.export.huggingface_tokenizer import (
    M2M_100_TOKENIZER,
    MARIAN_TOKENIZER,
    UNUSED_ROW,
    UNUSED_ROW_FORMAT,
)
from fairseq_ext.importing.hub import PublishedModel
from fairseq_ext.preprocessing.vocabulary_builder import format_language_token

_STORED_ATTRIBUTES = "legacy_behaviour", "language_codes", "add_prefix_space"
_SPECIAL_ATTRIBUTES = "bos_token", "pad_token", "eos_token", "unk_token"  # as in `SPECIALS`


@dataclass(frozen=True)
class TokenizerAdapter:
    """The conventions of one tokenizer class.

    Attributes:
        template: The reserved symbols around each sentence.
        token_pattern: Matches a language token, with the language's code as its group.
        token_format: Spells a new language's token, given its `code` and `script`.
        starts_with_language: Whether the target language's token replaces the decoder's first EOS.
    """

    template: Template = field(default_factory=Template)
    token_pattern: str | None = None
    token_format: str = ""
    starts_with_language: bool = False


_LANGUAGE_FIRST = Template(source_prefix=[SOURCE_PLACEHOLDER], target_prefix=[TARGET_PLACEHOLDER])
_LANGUAGE_LAST = ["</s>", SOURCE_PLACEHOLDER]
_MBART_TOKENS = r"([a-z]{2,3}_[A-Z]{2})", "{code}_XX"
_NLLB_TOKENS = r"([a-z]{2,3}_[A-Z][a-z]{3})", "{code}_{script}"
_ADAPTERS = {
    MARIAN_TOKENIZER: TokenizerAdapter(
        Template(source_prefix=[TARGET_PLACEHOLDER]), r">>([\w-]+)<<", ">>{code}<<"
    ),
    M2M_100_TOKENIZER: TokenizerAdapter(_LANGUAGE_FIRST, r"__([a-z]{2,3})__", "__{code}__"),
    "NllbTokenizer": TokenizerAdapter(_LANGUAGE_FIRST, *_NLLB_TOKENS),
    "MBart50Tokenizer": TokenizerAdapter(_LANGUAGE_FIRST, *_MBART_TOKENS),
    "MBartTokenizer": TokenizerAdapter(
        Template(source_suffix=_LANGUAGE_LAST), *_MBART_TOKENS, starts_with_language=True
    ),
    "RobertaTokenizer": TokenizerAdapter(Template(source_prefix=["<s>"], target_prefix=["<s>"])),
}
_LEGACY_NLLB_ADAPTER = TokenizerAdapter(
    Template(source_suffix=_LANGUAGE_LAST, target_prefix=[TARGET_PLACEHOLDER]), *_NLLB_TOKENS
)


@dataclass(frozen=True)
class ConvertedTokenizer:
    """A tokenizer of `transformers` in our terms.

    Attributes:
        adapter: The conventions of its class.
        config: The class and the options that export restores.
        source: The source vocabulary, with the special symbols first.
        target: The target vocabulary, likewise.
        source_rows: The symbol of each row of the original source embedding table.
        target_rows: The symbol of each row of the original target embedding table.
        language_tokens: The reserved symbol of each of the model's language codes.
    """

    adapter: TokenizerAdapter
    config: dict[str, Any]
    source: Vocabulary
    target: Vocabulary
    source_rows: list[str]
    target_rows: list[str]
    language_tokens: dict[str, str]


def convert_tokenizer(published: PublishedModel) -> ConvertedTokenizer:
    """Return the vocabularies that give the same tokens as the tokenizer of `published`."""
    original = published.tokenizer
    class_name = type(original).__name__
    if class_name not in _ADAPTERS:
        raise UserError(
            f"{published.name} has a {class_name}, and only these can be imported: "
            f"{', '.join(_ADAPTERS)}"
        )
    config = {"tokenizer_class": class_name}
    config |= {key: getattr(original, key) for key in _STORED_ATTRIBUTES if hasattr(original, key)}
    adapter = _LEGACY_NLLB_ADAPTER if config.get("legacy_behaviour") else _ADAPTERS[class_name]

    source_ids = original.get_vocab() | getattr(original, "lang_token_to_id", {})
    target_ids = getattr(original, "target_encoder", source_ids)
    language_tokens = _find_language_tokens(original, adapter)
    special_tokens = {
        token.content for token in original.added_tokens_decoder.values() if token.special
    }
    reserved = {*special_tokens, *language_tokens.values(), *filter(UNUSED_ROW.match, source_ids)}
    source_tokenizer, target_tokenizer = _build_tokenizers(published, source_ids, reserved)

    source_size = target_size = published.config.vocab_size
    if not getattr(published.config, "share_encoder_decoder_embeddings", True):
        target_size = published.config.decoder_vocab_size
    source_rows = _name_rows(published, source_ids, source_size, source_tokenizer)
    target_rows = _name_rows(published, target_ids, target_size, target_tokenizer)
    reserved.update(filter(UNUSED_ROW.match, [*source_rows, *target_rows]))
    source = _build_vocabulary(source_rows, source_tokenizer, reserved)
    target = _build_vocabulary(target_rows, target_tokenizer, reserved)
    language_tokens = {
        code: token for code, token in language_tokens.items() if token in source.reserved_ids
    }
    if adapter.token_pattern and class_name != MARIAN_TOKENIZER and not language_tokens:
        raise UserError(
            f"the {class_name} of {published.name} has no language tokens; restore its "
            "tokenizer.json and tokenizer_config.json"
        )
    return ConvertedTokenizer(
        adapter, config, source, target, source_rows, target_rows, language_tokens
    )


def _find_language_tokens(original: Any, adapter: TokenizerAdapter) -> dict[str, str]:
    if adapter.token_pattern is None:
        return {}
    if hasattr(original, "encoder"):  # SentencePiece-based classes keep them in vocab.json.
        candidates = [*getattr(original, "lang_token_to_id", ()), *original.encoder]
    else:
        candidates = [token.content for token in original.added_tokens_decoder.values()]
    # An exported model may also have languages that `prepare --vocab-from` added.
    pattern = re.compile(f"{adapter.token_pattern}|{format_language_token('(.+)')}")
    matches = map(pattern.fullmatch, candidates)
    return {match[1] or match[2]: match[0] for match in matches if match}


def _build_tokenizers(
    published: PublishedModel, token_ids: Mapping[str, int], reserved: set[str]
) -> tuple[SubwordTokenizer, SubwordTokenizer]:
    """Return the source and target tokenizers, which never produce a `reserved` token."""
    original = published.tokenizer
    if hasattr(original, "spm_source"):
        return (
            SentencePieceTokenizer(original.spm_source.serialized_model_proto()),
            SentencePieceTokenizer(original.spm_target.serialized_model_proto()),
        )
    tokenizer: SubwordTokenizer
    if hasattr(original, "sp_model"):
        tokenizer = SentencePieceTokenizer(original.sp_model.serialized_model_proto())
    else:
        tokens = sorted(token_ids.keys() - reserved, key=token_ids.__getitem__)
        if len(tokens) <= 1:  # transformers substitutes an empty vocabulary for missing files.
            raise UserError(f"{published.name} has no tokenizer files; save the tokenizer there")
        model = original.backend_tokenizer.to_str().encode()
        tokenizer = JsonTokenizer(set_json_tokens(model, ["<unk>", *tokens]))
    return tokenizer, tokenizer


def _name_rows(
    published: PublishedModel,
    token_ids: Mapping[str, int],
    row_count: int,
    tokenizer: SubwordTokenizer,
) -> list[str]:
    """Return a distinct dictionary symbol for each of `row_count` embedding rows."""
    rows = [UNUSED_ROW_FORMAT.format(index) for index in range(row_count)]
    for token, index in token_ids.items():
        # A dictionary file has one symbol on each line, and normalized text has no line break.
        if index < row_count and "\n" not in token and "\r" not in token:
            rows[index] = (
                tokenizer.to_symbol(token) if isinstance(tokenizer, JsonTokenizer) else token
            )
    for symbol, attribute in zip(SPECIALS, _SPECIAL_ATTRIBUTES, strict=True):
        token = getattr(published.tokenizer, attribute) or symbol
        if token != symbol or (symbol not in rows and symbol != "<s>"):
            raise UserError(
                f"{published.name} has the {attribute} {token}, and only {symbol} within its "
                f"{row_count:,} embedding rows is supported"
            )
    return rows


def _build_vocabulary(
    rows: list[str], tokenizer: SubwordTokenizer, reserved: set[str]
) -> Vocabulary:
    symbols = [symbol for symbol in rows if symbol not in SPECIALS]
    return Vocabulary(symbols, tokenizer, reserved.intersection(symbols))
