"""Which requests need fairseq's own search, and which options it then rules out."""

from collections.abc import Sequence
from typing import Any

from fairseq.models import BaseFairseqModel, FairseqIncrementalDecoder

from fairseq_ext.errors import UserError
from fairseq_ext.flags import format_flag
from fairseq_ext.search.options import ExtensionOptions, SearchOptions

_FAIRSEQ_ONLY = "score_reference", "constraints", "lm_path", "retain_dropout"


def has_incremental_decoders(models: Sequence[BaseFairseqModel]) -> bool:
    decoders = (getattr(model, "decoder", None) for model in models)
    return all(isinstance(decoder, FairseqIncrementalDecoder) for decoder in decoders)


def find_unsupported_feature(
    models: Sequence[BaseFairseqModel],
    args: Any,
    seq_gen_cls: Any,
    extra_gen_cls_kwargs: dict[str, Any] | None,
    prefix_allowed_tokens_fn: Any,
) -> str | None:
    """Name the first feature of a `build_generator` call that only fairseq's search has."""
    extra_kwargs = {k: v for k, v in (extra_gen_cls_kwargs or {}).items() if v is not None}
    extra_kwargs.pop("lm_weight", None)  # fairseq-generate passes it even without --lm-path.
    features = {format_flag(name): getattr(args, name, None) for name in _FAIRSEQ_ONLY} | {
        "this architecture": not has_incremental_decoders(models),
        "--full-context-alignment": getattr(args, "print_alignment", None)
        and any(getattr(model, "full_context_alignment", False) for model in models),
        "a custom generator": seq_gen_cls or extra_kwargs,
        "prefix_allowed_tokens_fn": prefix_allowed_tokens_fn
        or getattr(args, "prefix_allowed_tokens_fn", None),
    }
    return next((name for name, is_used in features.items() if is_used), None)


def reject_unsupported_options(options: SearchOptions, args: Any, feature: str) -> None:
    """Raise a `UserError` for an option that fairseq's search, which `feature` needs, lacks."""
    names = list(vars(ExtensionOptions()))  # Not --bf16, which may be meant for training alone.
    if getattr(args, "constraints", None):  # fairseq's constrained search is a strategy itself.
        names += ["sampling", "diverse_beam_groups", "diversity_rate", "match_source_len"]
    for name in names:
        if getattr(options, name) != getattr(SearchOptions, name):
            raise UserError(f"{format_flag(name)} does not work with {feature}; remove one of them")
