"""A fix for training on a data directory with several training splits."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from fairseq.tasks import translation

from fairseq_ext.corpus.manifest import Manifest
from fairseq_ext.errors import UserError
from fairseq_ext.patches.patching import wrap

_DEFAULT_RATIO = translation.TranslationConfig.upsample_primary


def default_upsampling_from_manifest(
    original: Callable, data_path: str, split: str, *args: Any, **kwargs: Any
) -> Any:
    """Default --upsample-primary to the manifest's. fairseq's -1 crashes if there is a `train1`."""
    ratio = kwargs.get("upsample_primary", 1)
    if ratio == _DEFAULT_RATIO:
        manifest = Manifest.read(Path(data_path))
        statistics = manifest.splits.get(split, {}) if manifest else {}
        kwargs["upsample_primary"] = statistics.get("upsample", 1)
    elif ratio < 0:
        raise UserError(f"--upsample-primary must be 0 or more, not {ratio}")
    return original(data_path, split, *args, **kwargs)


def install_hooks() -> None:
    wrap(translation, "load_langpair_dataset", default_upsampling_from_manifest)
