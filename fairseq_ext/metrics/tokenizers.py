"""Choosing and running sacreBLEU's tokenizers.

`13a` splits at spaces and ASCII punctuation, so it sees a Chinese or Thai sentence as one word.
"""

from collections.abc import Callable, Sequence
from functools import cache

import regex
from sacrebleu.metrics import BLEU

from fairseq_ext.corpus import languages
from fairseq_ext.errors import UserError

TOKENIZERS = tuple(BLEU.TOKENIZERS)

# These include file suffixes that are not ISO 639 codes, such as `cn` and `jp`.
_CHINESE = {"zh", "yue", "wuu", "lzh", "cn", "zhs", "zht", "chinese"}
# sacreBLEU's word segmenters for Japanese and Korean need MeCab, and it has none for the others.
_BY_CHARACTER = {
    *("ja", "ko", "th", "lo", "km", "my", "bo", "dz", "jp"),
    *("japanese", "korean", "thai", "khmer", "burmese", "tibetan"),
}
_BY_CHARACTER_SCRIPTS = (
    r"[\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
)
_SAMPLE_LINES = 200
# Well under a half, since one Chinese character says as much as several Latin letters.
_SCRIPT_SHARE = 0.2


def select_tokenizer(lang: str | None, text: Sequence[str] = ()) -> str:
    """Return sacreBLEU's tokenizer for a language code such as `de`, `zh-CN` or `jpn_Jpan`.

    Where the code is missing or names no language (`tgt`), the script of `text` decides.
    """
    code = languages.parse_code(lang).base if lang else ""
    if code in _CHINESE:
        return "zh"
    if code in _BY_CHARACTER:
        return "char"
    return _select_by_script(text)


@cache
def build_word_splitter(tokenize: str) -> Callable[[str], list[str]]:
    """Return the function that splits a line into words as the named tokenizer does."""
    if tokenize not in TOKENIZERS:
        raise UserError(f"--tokenize {tokenize} is unknown: choose from {', '.join(TOKENIZERS)}")
    try:
        tokenizer = BLEU(tokenize=tokenize).tokenizer
    except (ImportError, RuntimeError) as error:
        raise UserError(f"--tokenize {tokenize}: {' '.join(str(error).split())}") from error
    if tokenize != "13a":
        return lambda line: tokenizer(line.rstrip()).split()
    # 13a's slow patterns never reach across a space, so only words with punctuation need them.
    return lambda line: " ".join(
        [word if word.isalnum() else tokenizer(word) for word in line.split()]
    ).split()


def _select_by_script(text: Sequence[str]) -> str:
    sample = "".join(text[:: len(text) // _SAMPLE_LINES + 1])
    han = len(regex.findall(r"\p{Han}", sample))
    other = len(regex.findall(_BY_CHARACTER_SCRIPTS, sample))
    if han + other <= _SCRIPT_SHARE * sum(map(str.isalpha, sample)):
        return "13a"
    # Japanese mixes Han with kana, which `zh` leaves unsplit.
    return "char" if other > _SCRIPT_SHARE * (han + other) else "zh"
