"""--replace-unk: each <unk> becomes the source word that it attends to most (Jean et al. 2015)."""

from collections.abc import Sequence
from typing import Any

from fairseq import utils
from fairseq.data import Dictionary

from fairseq_ext.corpus.cleaning import read_lines
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.corpus.tokenizers import WORD_START
from fairseq_ext.corpus.vocabulary import EOS, PAD, UNK
from fairseq_ext.corpus.words import find_word_spans
from fairseq_ext.errors import UserError
from fairseq_ext.tasks.line_parts import Hypotheses


class UnknownWordReplacer:
    """Replaces <unk> in the hypotheses of `split`, before fairseq prints and scores them.

    Each line of the file `lexicon_path`, which may be "", has a word and its translation. Other
    words are copied.
    """

    def __init__(
        self,
        data_directory: DataFolder,
        split: str,
        lexicon_path: str,
        split_sentences: bool | None,
    ) -> None:
        source_lines = data_directory.text(split, data_directory.source_lang)
        if source_lines is None:
            raise UserError(
                f"--replace-unk needs the source's text, which {data_directory.path} "
                "does not store; "
                "create a directory that does with `fairseq-ext prepare --vocab-from` this one"
            )
        self.data_directory = data_directory
        self.source_lines = source_lines
        self.split_sentences = split_sentences
        self.lexicon = _read_lexicon(lexicon_path) if lexicon_path else {}

    def __call__(
        self, sample: dict[str, Any], results: Sequence[Hypotheses], dictionary: Dictionary
    ) -> None:
        """Modify `results`, the hypotheses of `sample`, and add their new words to `dictionary`."""
        word_start = WORD_START if self.data_directory.target.takes_raw_text else ""
        sources = sample["net_input"]["src_tokens"].cpu()
        for index, source, hypotheses in zip(sample["id"].tolist(), sources, results, strict=True):
            line = self.source_lines[index]
            for hypothesis in hypotheses:
                tokens = hypothesis["tokens"]
                if UNK not in tokens or not hypothesis["alignment"]:
                    continue
                pairs = hypothesis["alignment"]
                if isinstance(pairs[0], list):  # --print-alignment soft
                    attention = hypothesis["attention"].T.cpu()
                    pairs = utils.extract_hard_alignment(attention, source, tokens.cpu(), PAD, EOS)
                sentences = [line]
                if EOS in tokens[:-1]:  # It was joined from the hypotheses of the line's sentences.
                    sentences = self.data_directory.split_lines([line], None, self.split_sentences)[
                        0
                    ]
                words = [
                    word
                    for text in sentences
                    for word in list_token_words(text, self.data_directory)
                ]
                positions = (tokens != EOS).nonzero()[:, 0]
                for source_index, target_index in pairs:
                    if tokens[positions[target_index]] == UNK:
                        word = self.lexicon.get(words[source_index], words[source_index])
                        tokens[positions[target_index]] = dictionary.add_symbol(word_start + word)


def list_token_words(sentence: str, data_directory: DataFolder) -> list[str]:
    """Return, for each token of the source `sentence`, the whole word that contains it."""
    spans = data_directory.source.find_token_spans(sentence)
    if data_directory.source.takes_raw_text:
        words = find_word_spans(sentence, data_directory.source_lang)
        spans = [next(word for word in words if word[1] > start) for start, _ in spans]
    return [sentence[start:end] for start, end in spans]


def _read_lexicon(path: str) -> dict[str, str]:
    lexicon = {}
    for line_number, line in enumerate(read_lines(path), 1):
        match line.split():
            case [word, translation, *_]:
                lexicon[word] = translation
            case [_]:
                raise UserError(f"{path}, line {line_number}: expected a word and its translation")
    return lexicon
