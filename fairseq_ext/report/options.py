"""The options of `fairseq-ext report`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fairseq_ext.errors import UserError
from fairseq_ext.flags import option
from fairseq_ext.metrics.scorer import METRICS
from fairseq_ext.metrics.tokenizers import TOKENIZERS
from fairseq_ext.search.options import SearchOptions
from fairseq_ext.utils.text_io import Encodings

MAX_EXAMPLES = 100
MAX_ATTENTION_SENTENCES = 10
FIGURE_FORMATS = ".png", ".svg", ".pdf"


@dataclass(frozen=True)
class ReportOptions:
    paths: Sequence[Path]
    destdir: Path = option(Path("report"), "output directory (default: report)", metavar="OUT")
    baseline: str | None = option(None, "a system or a run (default: the first)", metavar="NAME")
    primary_metric: str | None = option(
        None,
        "the metric of the verdict (default: the one that selected the checkpoints, or else bleu)",
        choices=METRICS,
        type=str.lower,
    )
    source_lang: str | None = option(
        None, "report only the pairs from this language", aliases=["-s"], metavar="LANG"
    )
    target_lang: str | None = option(
        None, "report only the pairs into this language", aliases=["-t"], metavar="LANG"
    )
    split: str | None = option(None, "the split to score on (default: test)", metavar="NAME")
    input: str | None = option(None, "other source sentences to translate", metavar="FILE")
    ref: Sequence[str] = option(
        (), "their references; repeat for several", aliases=["-r"], action="append", metavar="FILE"
    )
    data: Path | None = option(None, "the new path of a moved data directory", metavar="DIR")
    tokenize: str | None = option(None, "for BLEU (default: by language)", choices=TOKENIZERS)
    lowercase: bool = option(False, "ignore case")
    metrics: Sequence[str] = option(
        ("bleu", "chrf"),
        "add chrf++ or ter to BLEU, chrF and the primary metric",
        type=lambda text: text.lower().replace(",", " ").split(),
        metavar="LIST",
    )
    target_loss: Sequence[float] = option(
        (),
        "count the updates to this validation NLL (the log's nll_loss); repeat for several "
        "(default: the lowest that every finished run reaches)",
        action="append",
        metavar="X",
    )
    examples: int = option(5, "number of largest gains and losses to show")
    sentence: Sequence[int] = option(
        (), "plot the attention on source line N, from 1; repeat for several", action="append"
    )
    figure: Sequence[str] = option(
        (),
        "also write this plot into OUT, such as valid-bleu.png, valid-loss-by-time.pdf or "
        "bleu-by-length.svg; repeat for several",
        action="append",
        metavar="NAME",
    )
    cpu: bool = option(False, "use the CPU even if there is a GPU")
    # The remaining flags are shared with other commands.
    encoding: Encodings = "utf-8"
    split_sentences: bool | None = None
    user_dir: str | None = None
    search: SearchOptions | None = None  # None selects a recipe's outputs, or the default search.

    def __post_init__(self) -> None:
        if self.input and not self.ref:
            raise UserError("--input needs its translations: add --ref")
        if self.split and self.ref:
            raise UserError("--split and --ref both name the test sentences: leave one out")
        if unknown := set(self.metrics) - set(METRICS):
            raise UserError(
                f"--metrics {min(unknown)} is unknown: choose from {', '.join(METRICS)}"
            )
        if not 0 <= self.examples <= MAX_EXAMPLES:
            raise UserError(f"--examples must be from 0 to {MAX_EXAMPLES}, not {self.examples}")
        if len(self.sentence) > MAX_ATTENTION_SENTENCES:
            raise UserError(f"--sentence may be given at most {MAX_ATTENTION_SENTENCES} times")
        if not all(map(math.isfinite, self.target_loss)):
            raise UserError("--target-loss must be a finite number")
        for name in self.figure:
            if Path(name).suffix not in FIGURE_FORMATS or Path(name).name != name:
                raise UserError(
                    f"--figure takes a plot's name and one of {', '.join(FIGURE_FORMATS)}, "
                    f"as in valid-bleu.png, not {name}"
                )
        if self.data and not self.data.is_dir():
            raise UserError(f"--data {self.data} is not a directory")
