"""The options of `fairseq-ext import`."""

from dataclasses import dataclass
from pathlib import Path

from fairseq_ext.flags import REQUIRED, check_minimums, option

_VOCABULARY = "vocabulary"


@dataclass(frozen=True)
class ImportOptions:
    model: str
    destdir: Path = option(REQUIRED, "the model directory to write", metavar="OUT")
    source_lang: str | None = option(
        None, "the default source language, or several: es,pt", aliases=["-s"], metavar="LANG"
    )
    target_lang: str | None = option(
        None, "the default target language, or several", aliases=["-t"], metavar="LANG"
    )
    overwrite: bool = option(False, "replace an earlier model directory in OUT")
    trim_vocab: list[str] | None = option(
        None,
        "keep only the tokens that these corpora need, and all characters",
        nargs="+",
        action="extend",
        metavar="P",
        group=_VOCABULARY,
    )
    extend_vocab: list[str] | None = option(
        None,
        "add the missing characters and frequent subwords of these corpora, and a token for each "
        "language that the model lacks",
        nargs="+",
        action="extend",
        metavar="P",
        group=_VOCABULARY,
    )
    max_new_subwords: int = option(
        1000, "limit of --extend-vocab; 0 adds only characters", minimum=0, group=_VOCABULARY
    )
    related_lang: str | None = option(
        None,
        "the language whose token initializes a new language's (default: the mean of all)",
        metavar="LANG",
        group=_VOCABULARY,
    )

    def __post_init__(self) -> None:
        check_minimums(self)

    @property
    def source_langs(self) -> list[str]:
        return _split_languages(self.source_lang)

    @property
    def target_langs(self) -> list[str]:
        return _split_languages(self.target_lang)


def _split_languages(value: str | None) -> list[str]:
    langs = (lang.strip() for lang in (value or "").split(","))
    return list(dict.fromkeys(filter(None, langs)))
