"""Render results as HTML. The templates escape every value, so users' text stays text."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cache
from pathlib import Path
from typing import Any

import langcodes
import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image, ImageOps

from fairseq_ext.corpus.languages import is_code
from fairseq_ext.corpus.readers.files import strip_compression
from fairseq_ext.corpus.tokenizers import WORD_START
from fairseq_ext.inference.results import Translation
from fairseq_ext.serving.service import Direction, TextResult
lazy from fairseq_ext.analysis.attention import AttentionMap

MEDIUM_CONFIDENCE = 0.5
LOW_CONFIDENCE = 0.25
_PREVIEW_LINE_COUNT = 20
_HEATMAP_COLOR = "#1e3a8a"


@dataclass(frozen=True)
class Segment:
    """A word of a translation, the text between two words, or the position of omitted words."""

    text: str
    classes: Sequence[str] = ()  # of the stylesheet
    confidence: float | None = None
    source_span: tuple[int, int] | None = None


def segment_translation(
    translation: Translation, baseline: Translation, with_alignment: bool = True
) -> list[Segment]:
    """Split `translation` into segments, whose texts concatenate to its text.

    Args:
        translation: The translation to mark with its words' confidence.
        baseline: The translation against which words are marked as changed or omitted.
        with_alignment: Whether the segments include their source spans.
    """
    words = translation.words
    matcher = SequenceMatcher(
        a=[word.text for word in baseline.words], b=[word.text for word in words], autojunk=False
    )
    segments = []
    offset = 0
    for operation, _, _, start_index, end_index in matcher.get_opcodes():
        if operation == "delete":
            segments.append(Segment("", ["omission"]))
        for word in words[start_index:end_index]:
            classes = [] if operation == "equal" else ["changed"]
            if word.confidence < LOW_CONFIDENCE:
                classes.append("low-confidence")
            elif word.confidence < MEDIUM_CONFIDENCE:
                classes.append("medium-confidence")
            source_span = word.source_span if with_alignment else None
            segments.append(Segment(translation.text[offset : word.start]))
            segments.append(Segment(word.text, classes, word.confidence, source_span))
            offset = word.end
    segments.append(Segment(translation.text[offset:]))
    return [segment for segment in segments if segment.text or segment.classes]


def format_language(lang: str) -> str:
    """Return a label such as "German (de)", or `lang` alone if it is not a language code."""
    tag = format_language_tag(lang)
    return f"{langcodes.get(tag).language_name()} ({lang})" if tag else lang


def format_language_tag(lang: str) -> str:
    """Return the BCP 47 tag of `lang`, or "". Browsers select Chinese or Japanese glyphs by it."""
    is_valid = is_code(lang) and langcodes.tag_is_valid(lang)
    return langcodes.standardize_tag(lang) if is_valid else ""


def render_template(name: str, /, **values: Any) -> str:
    """Return templates/`name`.html, rendered with `values`."""
    return _build_environment().get_template(f"{name}.html").render(values)


def render_error(message: str | Exception) -> str:
    return render_template("error", message=str(message))


def render_progress(completed_count: int, total_count: int) -> str:
    return render_template("progress", completed_count=completed_count, total_count=total_count)


def render_text_result(result: TextResult, has_attention: bool) -> str:
    """Return the whole translation, followed by each sentence's alternatives."""
    has_confidence = any(sentence.translations[0].words for sentence in result.sentences)
    return render_template(
        "text_result", result=result, has_attention=has_attention, has_confidence=has_confidence
    )


def render_file_result(
    name: str, lines: Sequence[str], translations: Sequence[Translation], direction: Direction
) -> str:
    """Return a preview of the `translations` of the file `name`, and a button that saves them."""
    text = "".join(f"{translation.text}\n" for translation in translations)
    numbered = list(enumerate(translations, 1))
    warnings = {
        "Stopped at the length limit": [number for number, item in numbered if item.truncated],
        "Symbols that the model never saw in training": [
            number for number, item in numbered if item.unseen_symbols
        ],
    }
    stem = Path(strip_compression(Path(name))).stem
    return render_template(
        "file_result",
        name=f"{stem}.{direction.target_lang}.txt",
        content=base64.b64encode(text.encode()).decode(),
        line_count=len(lines),
        warnings=warnings,
        preview=list(zip(lines[:_PREVIEW_LINE_COUNT], translations, strict=False)),
        has_confidence=any(translation.words for translation in translations),
        direction=direction,
    )


def render_attention(attention: AttentionMap, translation: str) -> str:
    """Return a heatmap for each head, and one for their mean."""
    weights = np.array(attention.weights)  # [head, target token, source token]
    images = {"Mean": _encode_heatmap(weights.mean(0))}
    for head, head_weights in enumerate(weights):
        images[f"Head {head}"] = _encode_heatmap(head_weights)
    return render_template(
        "attention",
        translation=translation,
        images=images,
        source=list(map(_format_token, attention.source)),
        target=list(map(_format_token, attention.target)),
    )


def _format_token(token: str) -> str:
    return "(end)" if token == "</s>" else token.removeprefix(WORD_START) or "␣"


def _encode_heatmap(weights: np.ndarray) -> str:
    """Return the data URL of an image with one pixel for each weight, white for a weight of 0."""
    intensities = Image.fromarray((weights * 255).round().astype(np.uint8))
    buffer = io.BytesIO()
    ImageOps.colorize(intensities, "white", _HEATMAP_COLOR).save(buffer, "PNG")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


@cache
def _build_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("fairseq_ext.serving"), autoescape=True, undefined=StrictUndefined
    )
    environment.globals.update(
        segment_translation=segment_translation,
        format_language=format_language,
        format_language_tag=format_language_tag,
        MEDIUM_CONFIDENCE=MEDIUM_CONFIDENCE,
        LOW_CONFIDENCE=LOW_CONFIDENCE,
    )
    return environment
