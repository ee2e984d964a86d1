"""Pairs from a gettext catalog (.po), parsed by the Translate Toolkit."""

import gettext
import re
from collections.abc import Iterator
from pathlib import Path

import webencodings
lazy from translate.storage.pypo import pofile, pounit

from fairseq_ext.corpus import languages
from fairseq_ext.corpus.readers.directions import orient_pairs
from fairseq_ext.corpus.readers.files import InputFile
from fairseq_ext.corpus.readers.options import Pair, ReaderOptions
from fairseq_ext.errors import UserError
from fairseq_ext.utils.text_io import Encodings, list_encodings

_CHARSET = re.compile(r"(Content-Type: *text/plain; *charset=)([\w-]+)", re.I)
_SINGULAR_AND_PLURAL_COUNTS = (1, 5)


def read_catalog(file: InputFile, options: ReaderOptions) -> Iterator[Pair]:
    """Return a pair for each msgid and msgid_plural. A fuzzy translation is blank."""
    content = _read_as_utf8(file, options.encoding)
    try:
        catalog = pofile.parsestring(content)
        _, plural_expression = catalog.getheaderplural()
        select_form = gettext.c2py(plural_expression or "n != 1")
        form_indices = [select_form(count) for count in _SINGULAR_AND_PLURAL_COUNTS]
    except (ValueError, ArithmeticError) as error:
        cause = " ".join(str(error).split())[:200]
        raise UserError(f"{file.name} is not a readable gettext catalog: {cause}") from None
    tag = catalog.gettargetlanguage() or _infer_translation_language(file.path, options)
    options.notes.append(f"{file.name}: msgstr is {tag}")
    units = (unit for unit in catalog.units if unit.istranslatable())
    pairs = (pair for unit in units for pair in _extract_pairs(unit, form_indices))
    return orient_pairs(((pair, ("", tag)) for pair in pairs), file.name, options)


def _read_as_utf8(file: InputFile, encoding: Encodings) -> bytes:
    """Transcode the catalog from the charset of its header, unless --encoding names another."""
    encodings = list_encodings(encoding)
    if (charset := _CHARSET.search(file.opening)) and webencodings.lookup(charset[2]):
        encodings.insert(0, charset[2])
    text = file.read_document(encodings)
    return _CHARSET.sub(r"\1UTF-8", text, count=1).encode()


def _extract_pairs(unit: pounit, form_indices: list[int]) -> Iterator[Pair]:
    if not unit.hasplural():
        yield str(unit.source), "" if unit.isfuzzy() else str(unit.target)
        return
    forms = {} if unit.isfuzzy() else dict(enumerate(unit.target.strings))
    for original, index in zip(unit.source.strings, form_indices, strict=False):
        yield str(original), str(forms.get(index, ""))


def _infer_translation_language(path: Path, options: ReaderOptions) -> str:
    """Return the language of msgstr in a catalog whose header has none."""
    for lang in options.langs:
        if languages.score_code(lang, path.name.partition(".")[0]):
            return lang
    # By convention, msgid is English.
    is_target_english = languages.parse_code(options.target_lang).base == "en"
    return options.source_lang if is_target_english else options.target_lang
