"""Run a checkpoint on the evaluation set, for cached translations and for attention maps."""

import hashlib
import json
import logging
import sys
from dataclasses import asdict, dataclass
from functools import cache, cached_property
from importlib.metadata import version
from io import BytesIO
from itertools import batched, chain
from pathlib import Path

from fairseq.data import data_utils
from tqdm import tqdm

from fairseq_ext.analysis.attention import AttentionMap
from fairseq_ext.analysis.head_report import plot_attention
from fairseq_ext.analysis.tokens import label_tokens
from fairseq_ext.corpus.cleaning import read_lines
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.errors import UserError
from fairseq_ext.inference.defaults import read_default_options
from fairseq_ext.inference.results import TruncationCounter
from fairseq_ext.report.eval_set import EvalSet
from fairseq_ext.report.options import ReportOptions
from fairseq_ext.report.systems import NBestLists
from fairseq_ext.search.options import SearchOptions
from fairseq_ext.tasks.target_prefix import apply_template
from fairseq_ext.translator import Translator
from fairseq_ext.utils.atomic_io import write_atomically

logger = logging.getLogger(__name__)

MAX_ATTENTION_TOKENS = 100

_BATCH_LINES = 2000


@dataclass
class RunTranslator:
    checkpoint: Path
    directory: DataFolder
    eval_set: EvalSet
    options: ReportOptions

    @cached_property
    def translator(self) -> Translator:
        return Translator.load(
            self.directory.path,
            self.checkpoint,
            source_lang=self.directory.source_lang,
            target_lang=self.directory.target_lang,
            device="cpu" if self.options.cpu else None,
        )

    def translate(self) -> NBestLists:
        """Translate the evaluation set, or read its translations from the cache in --destdir."""
        defaults = read_default_options(self.directory.path)
        search = self.options.search or SearchOptions.from_mapping(defaults)
        path = self.options.destdir / "translations" / f"{self._compute_cache_key(search)}.txt"
        if not path.exists():
            starts = range(0, len(self.eval_set), _BATCH_LINES)
            path.parent.mkdir(parents=True, exist_ok=True)
            counter = TruncationCounter()
            with write_atomically(path) as file:
                for start in tqdm(starts, str(self.checkpoint), disable=None, leave=False):
                    sources, tags = self._get_sources(start, _BATCH_LINES)
                    nbest_lists = self.translator.translate_lines(
                        sources, search, tags, self.options.split_sentences, with_words=False
                    )
                    counter.add_lines(nbest_lists)
                    for translation in chain.from_iterable(nbest_lists):
                        file.write(f"{self._join_subwords(translation.text)}\n".encode())
            if counter.truncated_count:
                logger.warning("%s: %s", self.checkpoint, counter.format_warning())
        return list(map(list, batched(read_lines(path), search.nbest, strict=False)))

    def plot_attention(self, index: int) -> tuple[str, bytes]:
        """Return the beam search translation of line `index`, and an SVG of its attention.

        A line that is translated sentence by sentence is represented by its first sentence.
        """
        directory = self.directory
        searcher = apply_template(self.translator.get_searcher(), directory)
        lines, tags = self._get_sources(index, 1)
        split_sentences = self.options.split_sentences
        (parts,) = directory.encode_source_within(lines, sys.maxsize, tags, split_sentences)
        source = parts[0] if parts else []
        max_tokens = min(MAX_ATTENTION_TOKENS, searcher.max_source_length)
        if not 1 < len(source) <= max_tokens:
            raise UserError(f"a map takes 1 to {max_tokens} source tokens: choose with --sentence")
        has_attention = getattr(self.translator.models[0], "has_attention", True)
        best = searcher([source], SearchOptions(), with_attention=has_attention)[0][0]
        if best.attention is None:
            raise UserError("it has no attention")
        max_rows = min(MAX_ATTENTION_TOKENS, 2 * len(source) + 10)  # A poor model may never stop.
        attention = AttentionMap(
            translation=directory.target.decode(best.tokens),
            source=label_tokens(directory.source, source),
            target=label_tokens(directory.target, best.tokens)[:max_rows],
            weights=[best.attention[:max_rows, : len(source)].float().tolist()],
        )
        plot_attention(attention, svg := BytesIO())
        return attention.translation, svg.getvalue()

    def _compute_cache_key(self, search: SearchOptions) -> str:
        """Return a digest of everything that the translations depend on."""
        status = self.checkpoint.stat()
        digest = hashlib.sha256(_hash_file(self.checkpoint, status.st_mtime_ns, status.st_size))
        digest.update(f"{self.directory.source_lang}-{self.directory.target_lang}".encode())
        inputs = version("fairseq-ext"), self.eval_set.sources, self.eval_set.tags, asdict(search)
        splitting = self.options.split_sentences, self.directory.multi_sentence_lines
        digest.update(json.dumps(inputs + splitting).encode())
        if self.options.user_dir:
            for path in sorted(Path(self.options.user_dir).expanduser().rglob("*.py")):
                digest.update(path.read_bytes())
        return digest.hexdigest()[:24]

    def _get_sources(self, start: int, count: int) -> tuple[list[str], dict[str, list[str]]]:
        """Return `count` source lines from index `start`, and their tags."""
        assert self.eval_set.sources is not None
        rows = slice(start, start + count)
        tags = {name: lines[rows] for name, lines in self.eval_set.tags.items()}
        return self.eval_set.sources[rows], tags

    def _join_subwords(self, text: str) -> str:
        """Undo the subword segmentation of a `fairseq-preprocess` directory."""
        if self.directory.target.takes_raw_text:
            return text
        return data_utils.post_process(text, self.translator.task.tgt_dict.subword_style)


@cache
def _hash_file(path: Path, *_version: int) -> bytes:
    """Return the digest of a file, which is read once for all language pairs."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
