"""The options of `fairseq-ext export`."""

from dataclasses import dataclass
from pathlib import Path

from fairseq_ext.errors import UserError
from fairseq_ext.flags import REQUIRED, check_minimums, option

_DECODING = "decoding defaults"


@dataclass(frozen=True)
class ExportOptions:
    data: Path
    destdir: Path = option(REQUIRED, "the directory to write", metavar="OUT")
    path: str = option(
        "",
        "a checkpoint, several joined by ':' to average, or a run's --save-dir for its best "
        "checkpoint (default: DIR/model.pt)",
        metavar="CKPT",
    )
    average_last: int | None = option(None, "average the last N checkpoints of the run in --path")
    checkpoint_suffix: str | None = option(None, "of that run (default: inferred)", metavar="TEXT")
    format: str = option(
        "fairseq", "default: fairseq", choices=["fairseq", "ctranslate2", "huggingface"]
    )
    quantization: str | None = option(None, "of a CTranslate2 model's weights", choices=["int8"])
    overwrite: bool = option(False, "replace an earlier export in OUT")
    source_lang: str | None = option(None, "default: as trained", aliases=["-s"], metavar="LANG")
    target_lang: str | None = option(None, "default: as trained", aliases=["-t"], metavar="LANG")
    tune_generation: bool = option(
        False,
        "tune the length penalty, minimum length and repetition control on DIR's validation data",
        group=_DECODING,
    )
    tune_metric: str | None = option(
        None,
        "the metric to maximize (default: the run's, or chrf++ if that was a loss)",
        choices=["bleu", "chrf", "chrf++"],
        group=_DECODING,
    )
    tune_size: int = option(
        500, "the most validation lines to tune on, over all pairs", minimum=1, group=_DECODING
    )
    shortlist_text: Path | None = option(
        None,
        "learn the shortlist of the fast setting from the model's translations of these lines",
        metavar="FILE",
        group=_DECODING,
    )

    def __post_init__(self) -> None:
        check_minimums(self)
        if self.quantization and self.format != "ctranslate2":
            raise UserError("--quantization needs --format ctranslate2")
        if self.shortlist_text and self.format != "fairseq":
            raise UserError(f"--format {self.format} has no shortlist; leave out --shortlist-text")
        has_tuning_flag = self.tune_metric or self.tune_size != ExportOptions.tune_size
        if has_tuning_flag and not self.tune_generation:
            raise UserError("--tune-metric and --tune-size need --tune-generation")
