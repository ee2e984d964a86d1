"""Comparisons of an imported model with a `Reference`."""

import torch

from fairseq_ext.checkpoints import read_checkpoint
from fairseq_ext.corpus.vocabulary import EOS
from tests.importing.published import SOURCE_LINES, TARGET_LINES


def compute_logits(translator, source, target):
    directory = translator.data_directory
    source_ids = torch.tensor(directory.encode_source([source]))
    (target_ids,) = directory.target.encode([target])
    decoder_input = torch.tensor([[EOS, *directory.target_prefix, *target_ids[:-1]]])
    with torch.no_grad():
        return translator.models[0](source_ids, torch.tensor([source_ids.shape[1]]), decoder_input)[
            0
        ][0]


def assert_same_tokens(directory, reference, lines):
    source_symbols, target_symbols = map(reference.list_symbols, ("source", "target"))
    for line in lines:
        (source_ids,) = directory.encode_source([line])
        expected = [source_symbols[index] for index in reference.encode_source(line)]
        assert [directory.source.symbols[index] for index in source_ids] == expected
        target_ids = directory.target_prefix + directory.target.encode([line])[0][:-1]
        expected = [target_symbols[index] for index in reference.encode_decoder_input(line)[1:]]
        assert [directory.target.symbols[index] for index in target_ids] == expected


def assert_same_logits(translator, reference, source=SOURCE_LINES[0], target=TARGET_LINES[0]):
    """Compare the logits of every symbol that both vocabularies have, and return the error."""
    symbols = translator.data_directory.target.symbols
    expected = reference.compute_logits(source, target)
    reference_symbols = reference.list_symbols("target")[: expected.shape[1]]
    ids = {symbol: index for index, symbol in enumerate(symbols)}
    reference_ids = {symbol: index for index, symbol in enumerate(reference_symbols)}
    shared = list(ids.keys() & reference_ids.keys())
    assert len(shared) >= len(symbols) - 3
    actual = compute_logits(translator, source, target)[:, [ids[symbol] for symbol in shared]]
    expected = expected[:, [reference_ids[symbol] for symbol in shared]]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    return float((actual - expected).abs().max())


def assert_same_greedy_output(translator, reference, lines):
    directory = translator.data_directory
    symbols = reference.list_symbols("target")
    expected = []
    for line in lines:
        tokens = [symbols[index] for index in reference.generate_greedily(line)]
        ids = [directory.target.symbols.index(token) for token in tokens if token]
        expected.append(directory.target.decode(ids))
    assert any(expected)
    languages = {"source_lang": directory.source_lang, "target_lang": directory.target_lang}
    assert translator.translate(lines, beam=1, **languages) == expected


def assert_same_model(imported, reimported):
    for path in imported.iterdir():
        if path.name != "model.pt":
            assert (reimported / path.name).read_bytes() == path.read_bytes(), path.name
    before, after = (read_checkpoint(path / "model.pt") for path in (imported, reimported))
    assert after["cfg"] == before["cfg"]
    torch.testing.assert_close(after["model"], before["model"], atol=0, rtol=0)
