"""Access to the optional dependency `transformers`."""

from types import ModuleType

from fairseq_ext.errors import UserError


def import_transformers(feature: str) -> ModuleType:
    """Return the `transformers` module, or raise a `UserError` saying that `feature` needs it."""
    try:
        import transformers
    except ImportError:
        raise UserError(
            f"{feature} needs transformers: pip install 'fairseq-ext[pretrained]'"
        ) from None
    return transformers
