"""Read the text of --trim-vocab and --extend-vocab."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import batched, product
from pathlib import Path

from fairseq_ext.corpus import languages
from fairseq_ext.corpus.readers.corpora import find_corpora, read_pairs
from fairseq_ext.corpus.readers.coverage import CorpusView, find_views
from fairseq_ext.corpus.readers.files import InputFile, get_suffix, read_sentences
from fairseq_ext.corpus.readers.options import ReaderOptions

SOURCE, TARGET = range(2)

_BATCH_SIZE = 4096


def read_text_batches(
    values: Sequence[str], langs: tuple[Sequence[str], Sequence[str]], reader: ReaderOptions
) -> Iterator[tuple[int, Sequence[str]]]:
    """Yield batches of normalized lines, each with its side, `SOURCE` or `TARGET`.

    Args:
        values: Corpora as `prepare` takes them, or files whose suffix is a language code.
        langs: The source languages and the target languages.
        reader: The reading flags.
    """
    parallel_values = []
    for value in values:
        path = Path(value).expanduser()
        suffix = get_suffix(path)[1:]
        sides = [side for side in (SOURCE, TARGET) if languages.find_matches(suffix, langs[side])]
        if sides and path.is_file():
            lines = read_sentences(InputFile(path), reader.encoding)
            for batch in batched(lines, _BATCH_SIZE, strict=False):
                yield from ((side, batch) for side in sides)
        else:
            parallel_values.append(value)
    if not parallel_values:
        return
    pairs = [(source, target) for source, target in product(*langs) if source != target]
    if len(pairs) == 1:
        views = [
            (pairs[0], CorpusView(corpus)) for corpus in find_corpora(parallel_values, pairs[0])
        ]
    else:
        views = find_views(parallel_values, pairs, reader, needs_references=True)
    for pair, view in views:
        step = -1 if view.is_reversed else 1
        view_reader = replace(
            reader.select_languages(*pair[::step]),
            needs_declared_languages=view.declares_languages,
        )
        for rows in batched(read_pairs(view.corpus, view_reader), _BATCH_SIZE, strict=False):
            yield from zip((SOURCE, TARGET)[::step], zip(*rows, strict=True), strict=True)
