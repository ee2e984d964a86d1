"""`fairseq-ext serve`: translate typed text and uploaded files on a local web page."""

import argparse
import sys
from importlib.util import find_spec
from pathlib import Path

from fairseq_ext.cli.model_arguments import add_model_arguments, load_translator
from fairseq_ext.errors import UserError
from fairseq_ext.serving.sockets import format_url, is_loopback, open_listening_socket
lazy from fairseq_ext.serving.server import build_server
lazy from fairseq_ext.serving.service import TranslationService


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add(
        "--host",
        default="127.0.0.1",
        metavar="ADDRESS",
        help="the address to listen on; 0.0.0.0 admits anyone on the network, with no password "
        "(default: 127.0.0.1, this computer only)",
    )
    add("--port", type=int, default=7860, metavar="N", help="0 selects a free port (default: 7860)")
    add("--title", metavar="TEXT", help="the page's heading (default: the directory's name)")


def run_command(args: argparse.Namespace) -> None:
    if not find_spec("gradio"):
        raise UserError("the page needs Gradio; run: pip install 'fairseq-ext[serve]'")
    # Bind first, so that a busy port is reported before the model loads.
    with open_listening_socket(args.host, args.port) as listener:
        service = TranslationService(load_translator(args))
        title = args.title or Path(args.data_directory).resolve().name
        server = build_server(service, title, listener)
        if not is_loopback(listener):
            print(
                f"warning: with --host {args.host}, anyone who can reach this computer can use "
                "the model, and text is sent unencrypted",
                file=sys.stderr,
            )
        print(f"Open {format_url(listener)} in a browser. Press Ctrl-C to stop.", flush=True)
        server.run([listener])
