import torch

from fairseq_ext.corpus.vocabulary import SPECIALS
from fairseq_ext.models.vocabulary_growth import extend_weights, map_rows
from tests import tiny

OLD = [*SPECIALS, "▁un", "do", "able", "▁", "u", "n", "<0xC3>", "<0xA9>", "<2en>", "<2de>"]
LANGUAGES = {"<2en>", "<2de>", "<2fr>", "<2nl>"}


def test_new_symbols_map_to_related_rows():
    expected = {
        "▁undoable": ["▁un", "do", "able"],
        "doé": ["do", "<0xC3>", "<0xA9>"],
        "doж": [],
        "<2fr>": ["<2en>", "<2de>"],
        "<2nl>": ["<2de>"],
        "u<2en>": [],
    }
    rows = map_rows(OLD, [*OLD, *expected], {"<2nl>": ["<2de>"]}, LANGUAGES)
    assert rows[: len(OLD)] == [[index] for index in range(len(OLD))]
    assert [[OLD[i] for i in row] for row in rows[len(OLD) :]] == list(expected.values())


def test_tables_grow_by_means_and_stay_tied():
    weights = tiny.build_transformer(share_all_embeddings=True, output_bias=True).state_dict()
    rows = [[index] for index in range(37)] + [[4, 9], []]
    extended = extend_weights(weights, rows, rows)
    tables = [key for key in weights if extended[key].shape != weights[key].shape]
    assert len(tables) == 4
    for key in tables:
        old = weights[key]
        expected = torch.cat([old, torch.stack([(old[4] + old[9]) / 2, old.sum(0) / 37])])
        torch.testing.assert_close(extended[key], expected)
    assert len({extended[key].data_ptr() for key in tables}) == 2  # the table and the bias
