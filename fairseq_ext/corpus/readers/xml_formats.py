"""Pairs from TMX, XLIFF and WMT's XML, streamed through lxml."""

import codecs
import html
import re
from collections.abc import Iterator
from itertools import chain

from lxml import etree

from fairseq_ext.corpus import languages
from fairseq_ext.corpus.readers.directions import UNDECLARED, orient_pairs
from fairseq_ext.corpus.readers.files import InputFile
from fairseq_ext.corpus.readers.options import MissingLanguagesError, Pair, ReaderOptions
from fairseq_ext.errors import UserError
from fairseq_ext.utils.text_io import (
    MAX_LINE_CHARACTERS,
    Encodings,
    format_encoding_flag,
    select_encoding,
)

type Element = etree._Element
type Variants = list[tuple[str, Element]]  # the language tag and the element of each translation

_XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
# These elements hold the original document's markup. Others, such as `hi` and `g`, hold text.
_INLINE_CODES = {"bpt", "ept", "it", "ph", "ut", "x"}
_BREAK = re.compile(
    r"\s*(</?(w:)?(br|p|div|li|td|tr|tab|h\d)\b.*|\\((par|line|tab)\b.*|[nrt~]\s*))?", re.I | re.S
)
_ENTITIES = re.compile(r"(\s*&#?\w+;)+\s*")
_UNTRANSLATED_STATES = {"new", "needs-translation"}


def read_xml(file: InputFile, options: ReaderOptions) -> Iterator[Pair]:
    """Yield a pair for each unit of a TMX or XLIFF file, or each segment of a WMT test set."""
    elements = _iterate_units(file, options.encoding)
    first = next(elements, None)
    if first is None:
        raise UserError(
            f"{file.name} is XML with no TMX, XLIFF or WMT translation unit; "
            "export it in one of those formats"
        )
    units = chain([first], elements)
    match etree.QName(first).localname:
        case "tu":
            yield from _read_tmx(units, file.name, options)
        case "doc":
            yield from _read_wmt(units, file.name, options)
        case _:
            yield from orient_pairs(_read_xliff(units, file.name), file.name, options)


def _read_tmx(units: Iterator[Element], name: str, options: ReaderOptions) -> Iterator[Pair]:
    seen_tags: set[str] = set()
    has_match = False
    for unit in units:
        variants = _list_variants(unit, "{*}tuv")
        seen_tags.update(tag for tag, _ in variants)
        source, target = (_choose_variant(variants, lang, name) for lang in options.langs)
        if source is None or target is None or source is target:
            yield "", ""
        else:
            has_match = True
            yield (
                _extract_text(source.find("{*}seg"), name),
                _extract_text(target.find("{*}seg"), name),
            )
    if not has_match:
        raise _build_language_error(name, options, seen_tags)


def _read_wmt(documents: Iterator[Element], name: str, options: ReaderOptions) -> Iterator[Pair]:
    """Pair segments by id, with the first reference. Skip documents of other language pairs."""
    seen_tags: set[str] = set()
    has_match = False
    for document in documents:
        variants = _list_variants(document, "{*}src", "{*}ref")
        seen_tags.update(tag for tag, _ in variants)
        source, target = (_choose_variant(variants, lang, name) for lang in options.langs)
        if source is None or source is target or (target is None and len(variants) > 1):
            continue
        has_match = True
        target_segments = () if target is None else target.iter("{*}seg")
        targets = {segment.get("id", i): segment for i, segment in enumerate(target_segments)}
        for index, segment in enumerate(source.iter("{*}seg")):
            translation = targets.get(segment.get("id", index))
            yield _extract_text(segment, name), _extract_text(translation, name)
    if not has_match:
        raise _build_language_error(name, options, seen_tags)


def _read_xliff(units: Iterator[Element], name: str) -> Iterator[tuple[Pair, Pair]]:
    """Yield each `trans-unit` of XLIFF 1, or `segment` of XLIFF 2, with its language tags."""
    for unit in units:
        attributes: dict[str, str] = {}
        for element in unit, *unit.iterancestors():
            attributes = dict(element.attrib) | attributes
        if attributes.get("translate") == "no":
            yield ("", ""), UNDECLARED
            continue
        source = unit.find("{*}source")
        target = unit.find("{*}target")
        source_tag = attributes.get("source-language") or attributes.get("srcLang", "")
        target_tag = attributes.get("target-language") or attributes.get("trgLang", "")
        if target is not None:
            target_tag = target.get(_XML_LANG, target_tag)
            if target.get("state") in _UNTRANSLATED_STATES:
                target = None
        yield (_extract_text(source, name), _extract_text(target, name)), (source_tag, target_tag)


def _build_language_error(name: str, options: ReaderOptions, tags: set[str]) -> UserError:
    return MissingLanguagesError(
        f"{name}: no translation unit has both {' and '.join(options.langs)}; "
        f"its languages are: {', '.join(sorted(tags)) or 'none'}"
    )


def _iterate_units(file: InputFile, encodings: Encodings) -> Iterator[Element]:
    """Yield each translation unit, and free it once the caller has read it."""
    chunks, encoding = select_encoding(filter(None, file.chunks), file.path, encodings)
    chunks = iter(chunks)
    first_chunk = next(chunks, b"").lstrip()
    # As in every other format, a byte-order mark outranks --encoding.
    has_mark = first_chunk.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        # libxml2 rejects entities that expand out of proportion, and reads no other file.
        parser = etree.XMLPullParser(
            tag=("{*}tu", "{*}trans-unit", "{*}segment", "{*}doc"),
            resolve_entities="internal",
            remove_comments=True,
            remove_pis=True,
            encoding=None if has_mark or encoding.name == "utf-8" else encoding.name,
        )
        for chunk in chain([first_chunk], chunks):
            parser.feed(chunk)
            for _, unit in parser.read_events():
                yield unit
                unit.clear(keep_tail=True)
                for element in unit, *unit.iterancestors():
                    while element.getprevious() is not None:
                        del element.getparent()[0]
        parser.close()
    except LookupError:
        raise UserError(f"--encoding {encoding.name} is unknown to the XML parser") from None
    except etree.XMLSyntaxError as error:
        cause = " ".join(error.msg.split())
        if "encod" in cause.lower():
            cause += f"; name its encoding, as in {format_encoding_flag(file.path, 'windows-1252')}"
        raise UserError(f"{file.name}, line {error.lineno}: not readable XML: {cause}") from None


def _list_variants(unit: Element, *element_names: str) -> Variants:
    return [
        ((child.get(_XML_LANG) or child.get("lang") or "").strip(), child)
        for child in unit.iterchildren(*element_names)
    ]


def _choose_variant(variants: Variants, lang: str, name: str) -> Element | None:
    scores = [languages.score_tag(lang, tag) for tag, _ in variants]
    best_score = max(scores, default=0)
    if not best_score:
        return None
    best = [variant for variant, score in zip(variants, scores, strict=True) if score == best_score]
    if len(best) > 1 and len({languages.parse_code(tag) for tag, _ in best}) > 1:
        raise UserError(
            f"{name}, line {best[0][1].sourceline}: {' and '.join(tag for tag, _ in best)} "
            f"could each be {lang}; give the full code as the language"
        )
    return best[0][1]


def _extract_text(segment: Element | None, name: str) -> str:
    if segment is None:
        return ""
    text = _strip_inline_codes(segment)
    if len(text) > MAX_LINE_CHARACTERS:
        raise UserError(
            f"{name}, line {segment.sourceline}: a segment over the limit of "
            f"{MAX_LINE_CHARACTERS:,} characters"
        )
    return text


def _strip_inline_codes(element: Element) -> str:
    """Return the text of `element`. A code for a space, a break or a character keeps its effect."""
    parts = [element.text or ""]
    for child in element:
        code = child.text or child.get("equiv-text") or child.get("equiv")
        code_types = {child.get(key) for key in ("type", "ctype", "subType")}
        if etree.QName(child).localname not in _INLINE_CODES:
            parts.append(_strip_inline_codes(child))
        elif code_types & {"lb", "xlf:lb"} or (code and _BREAK.fullmatch(code)):
            parts.append(" ")
        elif code and _ENTITIES.fullmatch(code):
            parts.append(html.unescape(code))
        parts.append(child.tail or "")
    return "".join(parts)
