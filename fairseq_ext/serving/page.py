"""The page's Gradio components and their event handlers."""

import base64
from collections.abc import Iterator
from importlib.resources import files
from typing import Any

import gradio as gr

from fairseq_ext.errors import UserError
from fairseq_ext.serving import rendering
from fairseq_ext.serving.service import MAX_NBEST, Direction, TranslationService
from fairseq_ext.serving.uploads import (
    ENCODINGS,
    MAX_TEXT_CHARACTERS,
    MAX_UPLOAD_BYTES,
    OVERSIZE_MESSAGE,
    read_upload,
)

_MAX_QUEUED_EVENTS = 32
_MAX_SESSIONS = 32  # Gradio retains each session's last values in memory. No handler reads them.
_CONCURRENCY_LIMIT = 4  # for each handler; the service interleaves their calls to the model
# Text far over the limit is shortened in the browser, so that it gets the limit's message and
# not HTTP 413. A character has at most two UTF-16 code units.
_SHORTEN_TEXT = (
    f"(text, ...rest) => [(text ?? '').slice(0, {2 * MAX_TEXT_CHARACTERS + 2}).toWellFormed(), "
    "...rest]"
)
_EVENT_OPTIONS: dict[str, Any] = {
    "preprocess": False,  # The service validates every value.
    "api_visibility": "undocumented",
    "concurrency_limit": _CONCURRENCY_LIMIT,
}


def read_static_file(name: str) -> str:
    """Return the text of the packaged stylesheet or script `name`."""
    return files("fairseq_ext.serving").joinpath("static", name).read_text()


def build_theme() -> gr.themes.Base:
    """Return a theme that uses the system's fonts, and so downloads none."""
    return gr.themes.Default(
        primary_hue="blue",
        font=[gr.themes.Font("system-ui"), gr.themes.Font("sans-serif")],
        font_mono=[gr.themes.Font("monospace")],
    )


class _EventHandlers:
    """Stateless handlers, which return HTML. A `UserError` becomes a message on the page."""

    def __init__(self, service: TranslationService) -> None:
        self.service = service

    def translate_text(
        self, text: str, source_lang: str, target_lang: str, strategy: str, nbest: int
    ) -> tuple[str, str]:
        """Return the translations of `text`, and the attention of the first."""
        direction = Direction(source_lang, target_lang)
        try:
            result = self.service.translate_text(str(text or ""), direction, strategy, nbest)
        except UserError as error:
            return rendering.render_error(error), ""
        first = result.sentences[0]
        attention = self._render_attention(first.source, first.translations[0].text, direction)
        return rendering.render_text_result(result, self.service.has_attention), attention

    def show_attention(self, event: gr.EventData) -> str:
        """Return the attention of the translation whose button was clicked."""
        direction = Direction(event.sourceLang, event.targetLang)
        return self._render_attention(str(event.source), str(event.translation), direction)

    def translate_file(
        self, source_lang: str, target_lang: str, strategy: str, encoding: str, event: gr.EventData
    ) -> Iterator[str]:
        """Yield the progress of the file in `event`, and then its downloadable translation."""
        direction = Direction(source_lang, target_lang)
        name = str(event.name)
        translations = []
        try:
            lines = read_upload(name, base64.b64decode(event.content), encoding)
            yield rendering.render_progress(0, len(lines))
            for batch in self.service.translate_lines(lines, direction, strategy):
                translations += batch
                yield rendering.render_progress(len(translations), len(lines))
        except UserError as error:
            yield rendering.render_error(error)
            return
        yield rendering.render_file_result(name, lines, translations, direction)

    def update_targets(self, source_lang: str, target_lang: str) -> dict[str, Any]:
        """Offer only the target languages of `source_lang`."""
        targets = self.service.list_targets(source_lang)
        value = target_lang if target_lang in targets else next(iter(targets), None)
        return gr.update(choices=_list_language_choices(targets), value=value)

    def _render_attention(self, source: str, translation: str, direction: Direction) -> str:
        if not self.service.has_attention:
            return ""
        try:
            attention = self.service.compute_attention(source, translation, direction)
        except UserError as error:
            return rendering.render_error(f"Attention is not available: {error}")
        return rendering.render_attention(attention, translation)


def build_page(service: TranslationService, title: str) -> gr.Blocks:
    """Return the page for `service`, without the controls that its model does not support."""
    handlers = _EventHandlers(service)
    with gr.Blocks(title=title, fill_width=True, analytics_enabled=False) as page:
        gr.HTML(rendering.render_template("heading", title=title), js_on_load=None)
        with gr.Row():
            source_lang, target_lang = _add_language_controls(service, handlers)
            strategy_choices = [(item.label, name) for name, item in service.strategies.items()]
            strategy = gr.Dropdown(
                strategy_choices,
                label="Strategy",
                interactive=len(strategy_choices) > 1,
                filterable=False,
                scale=2,
            )
        with gr.Tab("Text"):
            _add_text_tab(handlers, [source_lang, target_lang, strategy])
        with gr.Tab("File"):
            _add_file_tab(handlers, [source_lang, target_lang, strategy])
    page.state_session_capacity = _MAX_SESSIONS
    page.vibe_mode = False
    return page.queue(max_size=_MAX_QUEUED_EVENTS, api_open=False)


def _list_language_choices(langs: list[str]) -> list[tuple[str, str]]:
    return sorted((rendering.format_language(lang), lang) for lang in langs)


def _add_language_controls(
    service: TranslationService, handlers: _EventHandlers
) -> tuple[gr.Dropdown, gr.Dropdown]:
    default = service.default_direction
    is_multilingual = len(service.directions) > 1
    source_lang = gr.Dropdown(
        _list_language_choices(service.list_sources()),
        value=default.source_lang,
        label="From",
        interactive=is_multilingual,
    )
    target_lang = gr.Dropdown(
        _list_language_choices(service.list_targets(default.source_lang)),
        value=default.target_lang,
        label="To",
        interactive=is_multilingual,
    )
    source_lang.change(
        handlers.update_targets,
        [source_lang, target_lang],
        target_lang,
        show_progress="hidden",
        **_EVENT_OPTIONS,
    )
    return source_lang, target_lang


def _add_text_tab(handlers: _EventHandlers, shared_inputs: list[gr.Dropdown]) -> None:
    with gr.Row():
        with gr.Column(scale=2):
            text = gr.Textbox(
                label="Text to translate",
                placeholder="Type or paste text, then press Translate or Shift+Enter.",
                lines=5,
                max_lines=16,
                autofocus=True,
                elem_id="source-text",
            )
            nbest = gr.Slider(
                1, MAX_NBEST, value=3, step=1, label="Translations of each sentence", buttons=[]
            )
            button = gr.Button("Translate", variant="primary")
        with gr.Column(scale=3):
            result = _add_html(
                rendering.render_template("text_placeholder"), "text-result", "result.js"
            )
    attention = _add_html("", "attention", "attention.js")
    gr.on(
        [button.click, text.submit],
        handlers.translate_text,
        [text, *shared_inputs, nbest],
        [result, attention],
        js=_SHORTEN_TEXT,
        show_progress="minimal",
        show_progress_on=result,
        **_EVENT_OPTIONS,
    )
    result.select(
        handlers.show_attention,
        outputs=attention,
        scroll_to_output=True,
        show_progress="hidden",
        **_EVENT_OPTIONS,
    )


def _add_file_tab(handlers: _EventHandlers, shared_inputs: list[gr.Dropdown]) -> None:
    # gr.File would keep uploads and results in a directory that every client can read from.
    form_html = rendering.render_template(
        "upload", max_bytes=MAX_UPLOAD_BYTES, oversize_message=OVERSIZE_MESSAGE
    )
    placeholder = rendering.render_template("file_placeholder")
    with gr.Row():
        with gr.Column(scale=2):
            encoding = gr.Dropdown(list(ENCODINGS.items()), label="Encoding", filterable=False)
            form = _add_html(form_html, "upload", "upload.js")
        with gr.Column(scale=3):
            result = _add_html(placeholder, "file-result", "result.js")
    event = form.submit(
        handlers.translate_file,
        [*shared_inputs, encoding],
        result,
        show_progress="hidden",
        **_EVENT_OPTIONS,
    )
    result.stop(lambda: placeholder, outputs=result, cancels=event, **_EVENT_OPTIONS)


def _add_html(value: str, element_id: str, script_name: str | None = None) -> gr.HTML:
    script = read_static_file(script_name) if script_name else None
    return gr.HTML(value, elem_id=element_id, js_on_load=script, apply_default_css=False)
