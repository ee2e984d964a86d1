"""Headless matplotlib figures with CJK fonts, in which labels are never parsed as math or TeX."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from io import BytesIO
from pathlib import Path

from fairseq_ext.errors import UserError

try:
    import noto_cjk_sans_otc
    from matplotlib import font_manager, style
    from matplotlib.figure import Figure
except ImportError as error:
    raise UserError(f"plots need {error.name}; run: pip install 'fairseq-ext[report]'") from error

_STYLE = {
    # Each glyph comes from the first font that has it.
    "font.family": ["DejaVu Sans", "Noto Sans CJK SC"],
    "font.size": 9,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "savefig.dpi": 110,
    "svg.hashsalt": "fairseq-ext",  # for reproducible SVG files
}


@cache
def _add_font() -> None:
    font_manager.fontManager.addfont(str(noto_cjk_sans_otc.FONT_PATH))


@contextmanager
def open_figure(path: Path | BytesIO, width: float, height: float) -> Iterator[Figure]:
    """Yield a figure of `width` by `height` inches, then save it to `path`; a buffer gets SVG."""
    _add_font()
    # Ignore the user's matplotlibrc, which might enable TeX.
    with style.context(["default", _STYLE]):
        figure = Figure((width, height), layout="constrained")
        yield figure
        if isinstance(path, BytesIO):
            figure.savefig(path, format="svg", metadata={"Date": None})
        else:
            figure.savefig(path)
