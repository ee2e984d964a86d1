"""Learn each language's dictionary and SentencePiece model."""

import io
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import compress
from pathlib import Path

import numpy as np
import sentencepiece

from fairseq_ext.corpus.folder import (
    JOINT_MODEL,
    SHARED_DICTIONARY,
    get_dictionary_path,
    get_separate_spm_path,
)
from fairseq_ext.corpus.manifest import TARGET_PLACEHOLDER, Manifest, Template, list_output_files
from fairseq_ext.corpus.tokenizers import WORD_START, SentencePieceTokenizer, WordTokenizer
from fairseq_ext.corpus.vocabulary import (
    BOS,
    EOS,
    PAD,
    SPECIALS,
    UNK,
    Vocabulary,
    read_dictionary,
    write_dictionary,
)
from fairseq_ext.errors import UserError
from fairseq_ext.preprocessing import orthography
from fairseq_ext.preprocessing.options import PrepareOptions
from fairseq_ext.preprocessing.split_files import SIDES, SplitFiles, read_text_batches
from fairseq_ext.utils.progress import show_progress

SAMPLE_BYTES = 32 << 20

RUN_SEPARATOR = "\x1e"  # between the parts of a word that no subword may span; never in text

_DEFAULT_SIZES = {"char": 8000, "word": 30000}
_SUBWORD_COUNTS = {
    500: 1000,
    5000: 3000,
    30_000: 5000,
    100_000: 6000,
    10**6: 16000,
    4 * 10**6: 32000,
}
_INCLUDED_ALPHABET_SIZE = 500
_BALANCING_EXPONENT = 0.3  # as in XLM-R (Conneau et al. 2020)
# SentencePiece's time and memory grow with the total length of the distinct words.
_MAX_TOTAL_WORD_LENGTH = 1_500_000
_MAX_WORD_LENGTH = 1000
_RESERVED_SYMBOL_COUNT = len(SPECIALS) + 256 + 1  # the byte fallback and ▁
_MIN_ALPHABET_SIZE = 100
_RESERVED_CHARACTERS = WORD_START + "▅"  # SentencePiece uses both internally.


def sample_batches(path: Path, fraction: float, seed: int) -> Iterator[list[str]]:
    """Yield a random `fraction` of the lines in `path`; the same lines of parallel files."""
    rng = np.random.default_rng(seed)
    for lines in read_text_batches(path):
        yield list(compress(lines, (rng.random(len(lines)) < fraction).tolist()))


def choose_vocabulary_size(pair_count: int, alphabet_size: int = 0) -> int:
    """Return the default number of subword symbols for a corpus.

    A small corpus cannot train many embeddings, and on a CPU the output projection is a main
    cost. The size is interpolated between the points of `_SUBWORD_COUNTS` on logarithmic axes.

    Args:
        pair_count: The number of training pairs, with a pair and its reverse counted once.
        alphabet_size: The number of recurring characters. Those past `_INCLUDED_ALPHABET_SIZE`,
            as in Chinese, are added to the size.
    """
    log_counts, log_sizes = np.log(list(_SUBWORD_COUNTS.items())).T
    size = np.exp(np.interp(np.log(pair_count), log_counts, log_sizes))
    size += max(alphabet_size - _INCLUDED_ALPHABET_SIZE, 0)
    return 500 * round(size / 500)


def list_distinct_corpora(trains: Iterable[SplitFiles]) -> list[SplitFiles]:
    """Return one of `trains` for each two languages, since a reverse direction repeats the text."""
    return list({frozenset(train.langs): train for train in trains}.values())


def group_text_paths(trains: Iterable[SplitFiles]) -> dict[str, list[Path]]:
    """Return the text files of `trains` by language."""
    paths: dict[str, list[Path]] = {}
    for train in trains:
        for lang in train.langs:
            paths.setdefault(lang, []).append(train.get_path(lang))
    return paths


def learn_vocabularies(
    directory: Path, trains: Sequence[SplitFiles], manifest: Manifest, options: PrepareOptions
) -> None:
    """Write vocabularies learned from `trains` into `directory`, and record them in `manifest`."""
    corpora = list_distinct_corpora(trains)
    paths = group_text_paths(corpora)
    is_joint = options.has_joint_vocabulary
    groups = [options.langs] if is_joint else [(lang,) for lang in options.langs]
    if len(trains) > 1:
        manifest.template = Template(source_prefix=[TARGET_PLACEHOLDER])
        manifest.language_tokens = {lang: format_language_token(lang) for lang in options.langs}
    reserved_symbols = list(manifest.language_tokens.values())
    for side, langs in zip(SIDES, groups, strict=False):
        unit = getattr(options, f"{side}_unit") or options.unit or "subword"
        requested_size = getattr(options, f"{side}_vocab_size") or options.vocab_size
        with show_progress(f"learning the {'-'.join(langs)} vocabulary"):
            word_counts = count_words({lang: paths[lang] for lang in langs}, options.seed)
            max_size = requested_size or _DEFAULT_SIZES.get(unit)
            if max_size is None:
                max_size = choose_vocabulary_size(
                    sum(map(len, corpora)), _count_alphabet(word_counts)
                )
            learned = _learn_vocabulary(
                word_counts, unit, max_size - len(reserved_symbols), options.seed
            )
        vocabulary = Vocabulary(
            [*learned.symbols[len(SPECIALS) :], *reserved_symbols], learned.tokenizer
        )
        size = len(vocabulary)
        if requested_size and size != requested_size:
            cause = "the text has no more" if size < requested_size else "bytes and letters need it"
            note = f"the vocabulary has {size:,} symbols, not {requested_size:,}: {cause}"
            options.reader.notes.append(note)
        if isinstance(vocabulary.tokenizer, SentencePieceTokenizer):
            path = (
                directory / JOINT_MODEL if is_joint else get_separate_spm_path(directory, langs[0])
            )
            path.write_bytes(vocabulary.tokenizer.model)
        if reserved_symbols:
            dictionary_paths = [directory / SHARED_DICTIONARY]
        else:
            dictionary_paths = [get_dictionary_path(directory, lang) for lang in langs]
        for path in dictionary_paths:
            write_dictionary(path, vocabulary, [0] * size)
        manifest.units |= dict.fromkeys(langs, unit)


def format_language_token(lang: str) -> str:
    """Return the reserved symbol of `lang`. No learned symbol mixes < with letters."""
    return f"<lang:{lang}>"


def check_added_datasets(destination: Path, staging: Path, langs: Sequence[str]) -> None:
    """Reject new dictionaries in `staging` that would change a dataset added to `destination`."""
    earlier_files = list_output_files(destination, "prepare")
    for lang in langs:
        old_path = get_dictionary_path(destination, lang)
        for dataset in sorted(destination.glob(f"*.*-*.{lang}.idx")):
            if Path(dataset.name) in earlier_files or not old_path.exists():
                continue
            if read_dictionary(old_path) != read_dictionary(get_dictionary_path(staging, lang)):
                raise UserError(
                    f"{dataset}, which prepare did not write, depends on {old_path.name}; keep "
                    f"that vocabulary with --vocab-from {destination}, or name a new --destdir"
                )


def count_words(paths: Mapping[str, Sequence[Path]], seed: int) -> dict[str, Counter[str]]:
    """Return each language's word counts in a sample of its `paths`.

    Beyond two languages, the counts are scaled so that a language's share of the text is
    proportional to its size to the power of `_BALANCING_EXPONENT`.
    """
    sizes = np.array([sum(path.stat().st_size for path in files) for files in paths.values()])
    shares = sizes ** (_BALANCING_EXPONENT if len(paths) > 2 else 1.0)
    fractions = np.minimum(SAMPLE_BYTES * shares / shares.sum() / sizes, 1)
    weights = shares / (sizes * fractions)
    counts = {}
    for lang, fraction, weight in zip(paths, fractions, weights / weights.min(), strict=True):
        word_counts: Counter[str] = Counter()
        for path in paths[lang]:
            for lines in sample_batches(path, fraction, seed):
                word_counts.update(" ".join(lines).split(" "))
        del word_counts[""]
        scale = float(weight)
        counts[lang] = Counter({word: round(n * scale) for word, n in word_counts.items()})
    return counts


def _count_alphabet(word_counts: Mapping[str, Counter[str]]) -> int:
    """Return the number of characters that occur more than once in the distinct words."""
    text = "".join(word for counts in word_counts.values() for word in counts)
    return int((np.bincount(np.frombuffer(text.encode("utf-32-le"), "<u4")) > 1).sum())


def _learn_vocabulary(
    word_counts: Mapping[str, Counter[str]], unit: str, size: int, seed: int
) -> Vocabulary:
    """Learn up to `size` symbols from word counts, which is much faster than from sentences."""
    counts: Counter[str] = Counter()
    if unit == "word":
        for lang, lang_counts in word_counts.items():
            counts.update(_split_punctuation(lang_counts, lang))
        most_common = counts.most_common(max(size - len(SPECIALS), 1))
        return Vocabulary(
            (symbol for symbol, _ in most_common), WordTokenizer(next(iter(word_counts)))
        )
    tokenizer = SentencePieceTokenizer(
        _train_sentencepiece(pool_words(word_counts, seed), unit, size)
    )
    return Vocabulary(tokenizer.pieces[len(SPECIALS) :], tokenizer)


def pool_words(word_counts: Mapping[str, Counter[str]], seed: int) -> Counter[str]:
    """Return a bounded sample of all languages' words, with `RUN_SEPARATOR` between their runs."""
    total_length = sum(len(word) for counts in word_counts.values() for word in counts)
    sampling_rate = _MAX_TOTAL_WORD_LENGTH / max(total_length, 1)
    pooled: Counter[str] = Counter()
    for counts in word_counts.values():
        sample = _subsample_rare_words(counts, sampling_rate, seed)
        letter_marks = orthography.find_letter_marks(sample)
        for word, count in sample.items():
            pooled[RUN_SEPARATOR.join(orthography.split_word(word, letter_marks))] += count
    return pooled


def _split_punctuation(word_counts: Counter[str], lang: str) -> Counter[str]:
    tokenizer = WordTokenizer(lang)
    symbol_counts: Counter[str] = Counter()
    for word, count in word_counts.items():
        for symbol, _ in tokenizer.tokenize(word):
            symbol_counts[symbol] += count
    return symbol_counts


def _subsample_rare_words(counts: Counter[str], sampling_rate: float, seed: int) -> dict[str, int]:
    """Keep a reweighted sample of the rare words; in unspaced text, each sentence is one."""
    samples = np.random.default_rng(seed).random(len(counts)).tolist()
    return {
        word[:_MAX_WORD_LENGTH]: max(count, round(1 / sampling_rate))
        for (word, count), sample in zip(counts.items(), samples, strict=True)
        if sample < count * sampling_rate
    }


def _train_sentencepiece(word_counts: dict[str, int], unit: str, size: int) -> bytes:
    char_counts: Counter[str] = Counter()
    for word, count in word_counts.items():
        for character in word:
            char_counts[character] += count
    del char_counts[RUN_SEPARATOR]
    alphabet = [char for char, _ in char_counts.most_common() if char not in _RESERVED_CHARACTERS]
    capacity = size - _RESERVED_SYMBOL_COUNT
    if unit != "char":  # Reserve a quarter for merges. The rarest characters fall back to bytes.
        capacity = capacity * 3 // 4
    alphabet = alphabet[: max(capacity, _MIN_ALPHABET_SIZE)]
    excluded = dict.fromkeys(map(ord, char_counts.keys() - set(alphabet)), " ")
    if unit == "char":
        excluded[ord(RUN_SEPARATOR)] = ""
    rows = [(word.translate(excluded).strip(" "), count) for word, count in word_counts.items()]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        # The trainer needs one word even from a text with no character that it can learn.
        sentence_iterator=iter([f"{word}\t{count}" for word, count in rows if word] or ["a\t1"]),
        input_format="tsv",
        model_writer=model,
        model_type="bpe" if unit == "subword" else unit,
        # `orthography` decides where a subword ends, in place of SentencePiece's script rules.
        pretokenization_delimiter="" if unit == "char" else RUN_SEPARATOR,
        split_by_unicode_script=False,
        split_by_number=False,
        vocab_size=max(size, _RESERVED_SYMBOL_COUNT + max(len(alphabet), 1)),
        hard_vocab_limit=False,
        character_coverage=1.0,
        byte_fallback=True,
        normalization_rule_name="identity",
        bos_id=BOS,
        pad_id=PAD,
        eos_id=EOS,
        unk_id=UNK,
        num_threads=1,  # recorded in the model, which must not depend on the machine
        minloglevel=2,
    )
    return model.getvalue()
