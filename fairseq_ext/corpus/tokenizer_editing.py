"""Add pieces to, and remove pieces from, a SentencePiece model or a Hugging Face tokenizer.json.

Both formats hold either a BPE or a unigram model. Each function returns a new serialized model.
"""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

lazy from sentencepiece import sentencepiece_model_pb2

_UNKNOWN_TOKEN = "<unk>"
_MERGE_BONUS = 1.0  # by which a new unigram piece's log-probability exceeds that of its two parts


def add_sentencepiece_pieces(model: bytes, pieces: Sequence[str]) -> bytes:
    """Append `pieces`, in descending priority, to the SentencePiece `model`."""
    proto = _parse_sentencepiece_model(model)
    scores = {entry.piece: entry.score for entry in proto.pieces}
    pieces = [piece for piece in dict.fromkeys(pieces) if piece not in scores]
    if proto.trainer_spec.model_type == proto.trainer_spec.UNIGRAM:
        new_scores = _score_unigram_pieces(scores, pieces)
    else:
        min_score = min(scores.values())
        new_scores = {piece: min_score - rank for rank, piece in enumerate(pieces, 1)}
    for piece, score in new_scores.items():
        proto.pieces.add(piece=piece, score=score)
    proto.trainer_spec.vocab_size = len(proto.pieces)
    return proto.SerializeToString()


def trim_sentencepiece_model(model: bytes, pieces: Collection[str]) -> bytes:
    """Keep `pieces`, the merges that produce them, and all characters, bytes and control pieces."""
    proto = _parse_sentencepiece_model(model)
    kept = set(pieces)
    if proto.trainer_spec.model_type == proto.trainer_spec.BPE:
        ranks = {entry.piece: -entry.score for entry in proto.pieces}
        kept.update(_trace_merges(pieces, lambda left, right: ranks.get(left + right)))
    entries = [
        (entry.piece, entry.score, entry.type)
        for entry in proto.pieces
        if entry.piece in kept or len(entry.piece) == 1 or entry.type != entry.NORMAL
    ]
    del proto.pieces[:]
    for piece, score, piece_type in entries:
        proto.pieces.add(piece=piece, score=score, type=piece_type)
    proto.trainer_spec.vocab_size = len(proto.pieces)
    return proto.SerializeToString()


def add_json_tokens(model: bytes, tokens: Sequence[str]) -> bytes:
    """Append `tokens`, in descending priority, to the tokenizer.json `model`."""
    spec = json.loads(model)
    old_tokens = _list_json_tokens(spec)
    known = set(old_tokens)
    tokens = [token for token in dict.fromkeys(tokens) if token not in known]
    subword_model = spec["model"]
    if subword_model["type"] == "Unigram":
        scores = _score_unigram_pieces(dict(subword_model["vocab"]), tokens)
        subword_model["vocab"] += scores.items()
    else:
        known.update(tokens)
        subword_model["merges"] += [pair for token in tokens for pair in _split_piece(token, known)]
    return _serialize_with_tokens(spec, [*old_tokens, *tokens])


def trim_json_tokenizer(model: bytes, tokens: Collection[str]) -> bytes:
    """Keep `tokens`, the merges that produce them, and all characters, in the tokenizer.json."""
    spec = json.loads(model)
    kept = {*tokens, _UNKNOWN_TOKEN}
    if spec["model"]["type"] == "BPE":
        ranks = {tuple(pair): rank for rank, pair in enumerate(spec["model"]["merges"])}
        kept.update(_trace_merges(tokens, lambda left, right: ranks.get((left, right))))
    remaining = [token for token in _list_json_tokens(spec) if token in kept or len(token) == 1]
    return _serialize_with_tokens(spec, remaining)


def set_json_tokens(model: bytes, tokens: Sequence[str]) -> bytes:
    """Make `tokens`, which include <unk>, the vocabulary of the tokenizer.json, in id order.

    The result adds no template, padding or truncation.
    """
    spec = json.loads(model) | dict.fromkeys(["post_processor", "padding", "truncation"])
    return _serialize_with_tokens(spec, tokens)


def _parse_sentencepiece_model(model: bytes) -> Any:
    return sentencepiece_model_pb2.ModelProto.FromString(model)  # type: ignore[attr-defined]


def _list_json_tokens(spec: dict[str, Any]) -> list[str]:
    vocabulary = spec["model"]["vocab"]
    if isinstance(vocabulary, dict):
        tokens = sorted(vocabulary, key=vocabulary.__getitem__)
    else:
        tokens = [token for token, _ in vocabulary]
    return list(dict.fromkeys([*tokens, *(added["content"] for added in spec["added_tokens"])]))


def _serialize_with_tokens(spec: dict[str, Any], tokens: Sequence[str]) -> bytes:
    """Return the tokenizer.json `spec` with the vocabulary `tokens`, and no special token."""
    token_ids = {token: index for index, token in enumerate(tokens)}
    subword_model = spec["model"]
    if subword_model["type"] == "Unigram":
        scores = dict(subword_model["vocab"])
        subword_model["vocab"] = [[token, scores.get(token, 0.0)] for token in tokens]
        subword_model["unk_id"] = token_ids[_UNKNOWN_TOKEN]
    else:
        subword_model["vocab"] = token_ids
        subword_model["merges"] = [
            (left, right)
            for left, right in subword_model["merges"]
            if left + right in token_ids and left in token_ids and right in token_ids
        ]
    spec["added_tokens"] = [
        added | {"id": token_ids[added["content"]]}
        for added in spec["added_tokens"]
        if added["content"] in token_ids and not added["special"]
    ]
    return json.dumps(spec, ensure_ascii=False).encode()


def _split_piece(piece: str, known: Collection[str]) -> list[tuple[str, str]]:
    """Return each pair of `known` pieces whose concatenation is `piece`."""
    pairs = ((piece[:index], piece[index:]) for index in range(1, len(piece)))
    return [(left, right) for left, right in pairs if left in known and right in known]


def _score_unigram_pieces(scores: Mapping[str, float], pieces: Sequence[str]) -> dict[str, float]:
    """Return log-probabilities under which each of `pieces` is preferred to its two parts."""
    min_score = min(scores.values())
    all_scores = dict(scores)
    for piece in pieces:
        candidates = [
            all_scores[left] + all_scores[right] + _MERGE_BONUS
            for left, right in _split_piece(piece, all_scores)
        ]
        all_scores[piece] = max(candidates, default=min_score)
    return {piece: all_scores[piece] for piece in pieces}


def _trace_merges(
    pieces: Iterable[str], get_rank: Callable[[str, str], float | None]
) -> Iterator[str]:
    """Yield the result of every merge that BPE applies to build each of `pieces`.

    `get_rank` returns the rank of merging two parts, the lowest first, or None if they never merge.
    """
    for piece in pieces:
        parts = list(piece)
        while candidates := [
            (rank, index)
            for index, pair in enumerate(pairwise(parts))
            if (rank := get_rank(*pair)) is not None
        ]:
            _, index = min(candidates)
            parts[index : index + 2] = [parts[index] + parts[index + 1]]
            yield parts[index]
