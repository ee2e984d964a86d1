import logging
from types import SimpleNamespace

from fairseq.models.wav2vec import wav2vec2_classification as module

from fairseq_ext.config.command import filter_messages
from fairseq_ext.patches import logs


def test_debug_logging_is_undone(monkeypatch):
    assert "basicConfig(level=logging.DEBUG)" in module.__loader__.get_source(module.__name__)
    root = logging.RootLogger(logging.WARNING)
    monkeypatch.setattr(logging, "root", root)
    logging.basicConfig(level=logging.DEBUG)
    logs.undo_debug_logging()
    assert (root.level, root.handlers) == (logging.WARNING, [])
    logging.basicConfig(level=logging.DEBUG, format="a user's own %(message)s")
    logs.undo_debug_logging()
    assert root.level == logging.DEBUG


def test_uninformative_messages_are_hidden(caplog):
    filter_messages()
    logger = logging.getLogger("fairseq_cli.train")
    for level, expected in (logging.INFO, 1), (logging.DEBUG, 3):
        caplog.clear()
        with caplog.at_level(level):
            logger.info("Start iterating over samples")
            logger.info(SimpleNamespace(a="config"))
            logger.info("done training")
        assert len(caplog.records) == expected
