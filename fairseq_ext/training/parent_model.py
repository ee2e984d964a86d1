"""Adapt the weights of --finetune-from-model to a data directory with more symbols or factors."""

import logging
from collections.abc import Mapping

import torch
from fairseq.models import BaseFairseqModel
from torch import Tensor

from fairseq_ext.checkpoints import FINGERPRINT_KEY, State
from fairseq_ext.corpus import languages
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.corpus.manifest import Manifest
from fairseq_ext.errors import UserError, format_suggestion
from fairseq_ext.models.vocabulary_growth import extend_weights, map_rows

logger = logging.getLogger(__name__)

_TABLE = "encoder.embed_tokens"
# Where a model without factors, and one with them, has its source token embeddings.
PLAIN_TABLE_KEY = f"{_TABLE}.weight"
_FACTORED_TABLE_KEY = f"{_TABLE}.tokens.weight"


def extend_vocabulary(state: State, data_directory: DataFolder, related: str | None) -> State:
    """Return `state` with rows for the symbols that `data_directory` appends to its dictionary.

    Args:
        state: The parent's checkpoint. It is returned unchanged unless its vocabulary is one that
            `data_directory` extends.
        data_directory: The data for fine-tuning.
        related: The value of --related-languages.
    """
    manifest = data_directory.manifest
    stored = state.get(FINGERPRINT_KEY)
    if not (manifest and stored and _is_ancestor(stored, manifest)):
        if related:
            raise UserError(
                f"--related-languages needs a new language, and {data_directory.path} does not "
                "extend the vocabulary of --finetune-from-model"
            )
        return state
    row_maps = []
    for side, vocabulary in ("source", data_directory.source), ("target", data_directory.target):
        old_size = int(stored[f"{side} vocabulary"].split()[0])
        old_symbols = vocabulary.symbols[:old_size]
        related_tokens = _parse_related_languages(related, manifest.language_tokens, old_symbols)
        language_tokens = set(manifest.language_tokens.values())
        row_maps.append(map_rows(old_symbols, vocabulary.symbols, related_tokens, language_tokens))
        logger.info("the %s vocabulary grows from %d to %d rows", side, old_size, len(vocabulary))
    fingerprint = data_directory.compute_fingerprint() | {"factors": stored["factors"]}
    weights = extend_weights(state["model"], *row_maps)
    return state | {"model": weights, FINGERPRINT_KEY: fingerprint}


def _is_ancestor(fingerprint: Mapping[str, str], manifest: Manifest) -> bool:
    """Return whether `fingerprint`, whatever its factors, is one that `manifest` extends."""
    return any(
        ancestor | {"factors": fingerprint["factors"]} == fingerprint
        for ancestor in manifest.parent_fingerprints
    )


def _parse_related_languages(
    text: str | None, language_tokens: Mapping[str, str], old_symbols: list[str]
) -> dict[str, list[str]]:
    """Return the related tokens of each new language's token, from "NEW:OLD[,NEW:OLD...]"."""
    known = set(old_symbols)
    old_langs = [lang for lang, token in language_tokens.items() if token in known]
    new_langs = [lang for lang, token in language_tokens.items() if token not in known]
    related: dict[str, list[str]] = {}
    for item in text.split(",") if text else []:
        new, _, old = (part.strip() for part in item.partition(":"))
        new = _resolve_language(new, new_langs, "new", item)
        old = _resolve_language(old, old_langs, "parent's", item)
        related.setdefault(language_tokens[new], []).append(language_tokens[old])
    return related


def _resolve_language(lang: str, codes: list[str], kind: str, item: str) -> str:
    """Return the one of `codes` that denotes `lang`, such as spa_Latn for es.

    The error names the `kind` of `codes`, and the `item` of --related-languages that has `lang`.
    """
    matches = languages.find_matches(lang, codes)
    if len(matches) == 1:
        return matches[0]
    problem = f"is none of the {kind} languages{format_suggestion(lang, codes)}"
    if matches:
        problem = f"matches {' and '.join(matches)}; name one of them"
    raise UserError(f"--related-languages takes NEW:OLD, and in {item!r}, {lang!r} {problem}")


def add_factor_weights(state: State, data_directory: DataFolder, model: BaseFairseqModel) -> State:
    """Return `state` with zero tag embeddings, if it has no factors and `model` sums some.

    The initial model then computes exactly what the parent does.
    """
    initial: dict[str, Tensor] = model.state_dict()
    if _FACTORED_TABLE_KEY not in initial or PLAIN_TABLE_KEY not in state["model"]:
        return state
    weights = dict(state["model"])
    table = weights[_FACTORED_TABLE_KEY] = weights.pop(PLAIN_TABLE_KEY)
    for key, tag_table in initial.items():
        if key.startswith(f"{_TABLE}.tags."):
            if tag_table.shape[1] != table.shape[1]:
                raise UserError(
                    "--finetune-from-model has no factors, so new ones must be summed: pass "
                    "--factor-combine sum, or name no architecture"
                )
            weights[key] = torch.zeros_like(tag_table, device="cpu")
    fingerprint = data_directory.compute_fingerprint()
    if FINGERPRINT_KEY in state:
        fingerprint = state[FINGERPRINT_KEY] | {"factors": fingerprint["factors"]}
    return state | {"model": weights, FINGERPRINT_KEY: fingerprint}
