"""The server over HTTP and in Chromium, and the errors of `fairseq-ext serve`."""

import base64
import json
import shutil
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from fairseq_ext.cli.main import build_parser, main
from fairseq_ext.serving.service import TranslationService
from fairseq_ext.serving.sockets import format_url, open_listening_socket
from tests.serving.echo import EchoTranslator
lazy from fairseq_ext.serving.server import build_server

pytestmark = pytest.mark.filterwarnings("ignore:::gradio")

TIMEOUT_SECONDS = 60
MARKUP = '<img src=x onerror="window.injected=1"> ${1+1} {{2}} `a` **b** &amp;'
# The indices of the page's event handlers, in their order of registration.
TRANSLATE_TEXT = 1
TRANSLATE_FILE = 3


@contextmanager
def block_outgoing_connections(allowed_address):
    """Record and fail every lookup or connection of this process, except to `allowed_address`."""
    attempts = []

    def guard(function, get_address):
        def call_guarded(*args, **kwargs):
            if tuple(address := get_address(args)) != allowed_address:
                attempts.append(address)
                raise OSError(f"the test blocks {address}")
            return function(*args, **kwargs)

        return call_guarded

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", guard(socket.getaddrinfo, lambda args: args[:2]))
        for name in "connect", "connect_ex":
            method = getattr(socket.socket, name)
            patch.setattr(socket.socket, name, guard(method, lambda args: args[1]))
        yield attempts


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Serve an `EchoTranslator`, in an environment that asks for Gradio's online features."""
    directory = tmp_path_factory.mktemp("site")
    translator = EchoTranslator()
    with (
        pytest.MonkeyPatch.context() as patch,
        open_listening_socket("127.0.0.1", 0) as listener,
        block_outgoing_connections(listener.getsockname()) as attempts,
    ):
        patch.chdir(directory)
        patch.setenv("GRADIO_TEMP_DIR", str(directory))
        patch.setenv("GRADIO_ALLOWED_PATHS", str(directory))
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "")  # Gradio sets it; this restores it afterwards.
        for name in "ANALYTICS_ENABLED", "SHARE", "SSR_MODE", "MCP_SERVER", "VIBE_MODE":
            patch.setenv(f"GRADIO_{name}", "True")
        url = format_url(listener)
        server = build_server(TranslationService(translator), f"</script>{MARKUP}", listener)
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        with httpx.Client(base_url=url, timeout=TIMEOUT_SECONDS, trust_env=False) as client:
            yield SimpleNamespace(
                url=url, client=client, directory=directory, translator=translator
            )
        server.should_exit = True
        thread.join()
    assert attempts == []


def submit_event(client, session, handler_index, inputs, event_data=None):
    body = {"fn_index": handler_index, "data": inputs, "event_data": event_data}
    return client.post("/gradio_api/queue/join", json={**body, "session_hash": session})


def wait_for_output(client, session):
    with client.stream("GET", "/gradio_api/queue/data", params={"session_hash": session}) as stream:
        for line in filter(None, stream.iter_lines()):
            message = json.loads(line.removeprefix("data: "))
            if message["msg"] == "process_completed":
                return message["output"]["data"][0]
    raise AssertionError("the event stream ended without a result")


def test_file_routes_are_absent(site):
    private = site.directory / "private.txt"
    private.write_text("private")
    paths = [
        f"/gradio_api/file={private}",
        "/gradio_api/file/private.txt",
        f"/gradio_api/file={site.url}/theme.css",
        f"/gradio_api/proxy={site.url}/theme.css",
        "/gradio_api/deep_link?session_hash=a",
        "/gradio_api/vibe-code",
        f"/static/{'%2e%2e/' * 12}{private}",
        f"/assets/{private}",
        "/private.txt",
        "/openapi.json",
    ]
    assert [site.client.get(path).status_code for path in paths] == [404] * len(paths)
    assert site.client.post("/gradio_api/upload", files={"files": b"a"}).status_code == 404
    assert list(site.directory.iterdir()) == [private]


def test_file_object_is_rejected_as_input(site):
    file_object = {"path": f"{site.url}/theme.css", "meta": {"_type": "gradio.FileData"}}
    for value in file_object, [file_object]:
        inputs = [value, "en", "de", "beam", 1]
        assert submit_event(site.client, "a", TRANSLATE_TEXT, inputs).status_code == 400
    assert submit_event(site.client, "a", TRANSLATE_FILE, [], {"a": file_object}).status_code == 400
    assert site.client.post("/gradio_api/queue/join", content=b"{").status_code == 400


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({"Host": "localhost:9000"}, 200),  # through an SSH tunnel
        ({"Host": "[::1]:9000"}, 200),
        ({"Host": "other.invalid"}, 400),
        ({"Host": "localhost.other.invalid"}, 400),
        ({"Origin": "http://other.invalid"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_host_and_origin_headers(site, headers, expected_status):
    assert site.client.get("/theme.css", headers=headers).status_code == expected_status


def test_oversized_body_is_rejected(site):
    assert submit_event(site.client, "a", TRANSLATE_TEXT, ["a" * 8_000_000]).status_code == 413


def test_text_is_translated_between_batches_of_another_users_file(site, monkeypatch):
    file_started = threading.Event()
    first_words = []

    def record_call(lines):
        first_words.append(lines[0].split()[0])
        file_started.set()
        if "typed" not in first_words:
            time.sleep(0.3)

    monkeypatch.setattr(site.translator, "before_translate", record_call)
    content = base64.b64encode((b"file " * 800 + b"end\n") * 20).decode()
    upload = {"name": "a.txt", "content": content}
    submit_event(site.client, "file", TRANSLATE_FILE, ["en", "de", "beam", "utf-8"], upload)
    assert file_started.wait(TIMEOUT_SECONDS)
    submit_event(site.client, "text", TRANSLATE_TEXT, ["typed", "en", "ar", "beam", 1])
    with ThreadPoolExecutor() as pool:
        text_html, file_html = pool.map(wait_for_output, [site.client] * 2, ["text", "file"])
    assert "typed #ar-0" in text_html and "#de-0" not in text_html
    assert "Translated 20 lines" in file_html and "#ar-0" not in file_html
    assert first_words[-1] == "file"


@pytest.fixture(scope="module")
def page(site):
    """Open the page in Chromium. A request to any other origin is aborted, and fails the tests."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    problems = []

    def abort_request(route):
        problems.append(route.request.url)
        route.abort()

    with sync_playwright() as playwright:
        resolver_rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=chromium, args=[resolver_rules])
        page = browser.new_page(viewport={"width": 1200, "height": 900})
        page.set_default_timeout(TIMEOUT_SECONDS * 1000)
        expect.set_options(timeout=TIMEOUT_SECONDS * 1000)
        page.route(lambda url: not url.startswith(f"{site.url}/"), abort_request)
        # The console reports failed requests, and those that the content security policy blocks.
        page.on("console", lambda entry: entry.type == "error" and problems.append(entry.text))
        page.on("pageerror", lambda error: problems.append(error.message))
        page.goto(site.url)
        yield page
        assert page.evaluate("window.injected") is None
        browser.close()
    assert problems == []


def translate_text(page, text):
    page.get_by_role("tab", name="Text").click()
    page.get_by_label("Text to translate").fill(text)
    page.get_by_role("button", name="Translate", exact=True).click()


def translate_file(page, path, content):
    path.write_bytes(content)
    page.get_by_role("tab", name="File").click()
    page.locator("#upload input").set_input_files(path)
    page.get_by_role("button", name="Translate file").click()


def select_option(page, label, option):
    page.get_by_label(label, exact=True).click()
    page.get_by_role("option", name=option).click()


def test_page_shows_markup_as_text(page):
    translate_text(page, MARKUP)
    expect(page.locator(".full-text")).to_have_text(f"{MARKUP} #de-0")
    expect(page.locator("h1")).to_have_text(f"</script>{MARKUP}")
    expect(page.locator(".translation .changed")).to_have_text(["#de-1", "#de-2"])
    page.get_by_role("button", name="Attention").last.click()
    expect(page.locator("#attention h2")).to_have_text(f"Attention: {MARKUP} #de-2")


def test_page_marks_confidence_alignment_and_attention(page):
    translate_text(page, "𠮷 rare rarest")
    word = page.locator(".translation .low-confidence").first
    expect(word).to_have_attribute("title", "Confidence: 10%")
    word.hover()
    assert page.evaluate("[...CSS.highlights.get('aligned-source')].join()") == "rarest"
    page.get_by_text("Head 1").click()
    expect(page.locator(".heatmap img")).to_have_attribute("alt", "Attention weights: Head 1")


def test_page_reports_size_limits(page, tmp_path):
    translate_text(page, "a" * 30_000)
    expect(page.locator("#text-result")).to_contain_text("limit of 10,000 characters")
    translate_file(page, tmp_path / "large.txt", b"a" * 5_000_001)
    expect(page.locator("#upload")).to_contain_text("limit of 5 MB")


def test_page_downloads_translated_file(page, site, tmp_path):
    files_before = list(site.directory.iterdir())
    translate_file(page, tmp_path / "笔记 <b>.txt", f"{MARKUP}\r\n\r\n你好\r\n".encode("utf-16"))
    with page.expect_download() as download:
        page.get_by_role("button", name="Download 笔记 <b>.de.txt").click()
    assert download.value.path().read_bytes().decode() == f"{MARKUP} #de-0\n\n你好 #de-0\n"
    assert list(site.directory.iterdir()) == files_before


def test_page_stops_file_translation(page, site, tmp_path, monkeypatch):
    monkeypatch.setattr(site.translator, "before_translate", lambda lines: time.sleep(0.3))
    translate_file(page, tmp_path / "long.txt", (b"a" * 4000 + b"\n") * 300)
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#file-result")).to_contain_text("The translated file appears here")


def test_page_selects_languages_and_text_direction(page):
    select_option(page, "To", "Arabic (ar)")
    translate_text(page, "مرحبا بالعالم")
    line = page.locator(".full-text div")
    expect(line).to_have_text("مرحبا بالعالم #ar-0")
    expect(line).to_have_css("direction", "rtl")
    select_option(page, "From", "Chinese (zh)")
    expect(page.get_by_label("To", exact=True)).to_have_value("English (en)")
    translate_text(page, "你好")
    expect(line).to_have_text("你好 #en-0")
    select_option(page, "From", "English (en)")
    expect(page.get_by_label("To", exact=True)).to_have_value("German (de)")


def test_default_host_is_loopback():
    assert build_parser("serve").parse_args(["serve", "model"]).host == "127.0.0.1"


def test_command_errors_are_one_line(capsys, monkeypatch):
    with open_listening_socket("127.0.0.1", 0) as listener:
        port = listener.getsockname()[1]
        assert main(["serve", "model", f"--port={port}"]) == 1
    assert main(["serve", "model", "--port=70000"]) == 1
    assert main(["serve", "model", "--host="]) == 1
    monkeypatch.setitem(sys.modules, "gradio", None)
    assert main(["serve", "model"]) == 1
    expected = [f"--port {port} is in use", "from 0 to 65535", "--host is empty", "[serve]"]
    for line, fragment in zip(capsys.readouterr().err.splitlines(), expected, strict=True):
        assert fragment in line
