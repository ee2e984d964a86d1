"""User-registered search strategies."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from fairseq_ext import Translator
from fairseq_ext.cli.main import main
from fairseq_ext.errors import UserError
from fairseq_ext.search import strategies
from fairseq_ext.search.options import SearchOptions
from tests.search.helpers import build_model, generate, get_tokens

STORED = Path(__file__).parents[1] / "stored" / "v1"
PLUGIN = """
from dataclasses import dataclass

import fairseq_ext.plugin
from fairseq_ext.search.strategies import BeamSearch, register_search_strategy


@register_search_strategy("banned_token")
@dataclass
class BannedToken(BeamSearch):
    token: int = -1

    def select_candidates(self, step, next_token):
        scores, tokens = step.score_continuations(next_token, self.beam_size + 2)
        return self.select_best(scores.masked_fill(tokens == self.token, -float("inf")), tokens)
"""


@pytest.fixture(autouse=True)
def registry(monkeypatch):
    """Register the plugin's strategy for one test."""
    monkeypatch.setattr(strategies, "STRATEGY_REGISTRY", dict(strategies.STRATEGY_REGISTRY))
    exec(PLUGIN, {"__name__": __name__})


@pytest.fixture(scope="module")
def translator():
    return Translator.load(STORED / "plain", STORED / "transformer.pt")


def test_translator_and_translate_use_registered_strategy(translator, tmp_path, capfd):
    options = {"search_strategy": "banned_token"}
    assert translator.translate("One two.", **options) == "Eins zwei."
    banned = translator.data_directory.target.symbols.index("▁zwei")
    actual = translator.translate("One two.", search_strategy_args={"token": banned}, **options)
    assert actual.startswith("Eins") and actual != "Eins zwei."

    (tmp_path / "input").write_text("One two.\n")
    flags = [f"--path={STORED / 'transformer.pt'}", f"--input={tmp_path / 'input'}"]
    flags += ["--search-strategy=banned_token", f'--search-strategy-args={{"token": {banned}}}']
    assert main(["translate", str(STORED / "plain"), *flags]) == 0
    assert capfd.readouterr().out == f"{actual}\n"


def test_fairseq_generate_uses_strategy_from_user_dir(translator, tmp_path):
    (tmp_path / "my_plugin").mkdir()
    (tmp_path / "my_plugin" / "__init__.py").write_text(PLUGIN)
    banned = translator.data_directory.target.symbols.index("▁zwei")
    command = [sys.executable, "-m", "fairseq_cli.generate", STORED / "plain", "--gen-subset=valid"]
    command += ["--path", STORED / "transformer.pt", "--user-dir", tmp_path / "my_plugin"]
    command += ["--search-strategy=banned_token", f'--search-strategy-args={{"token": {banned}}}']
    lines = subprocess.check_output(command, text=True).splitlines()

    kwargs = {"search_strategy": "banned_token", "search_strategy_args": {"token": banned}}
    sources = translator.data_directory.text("valid", "en")
    expected = translator.translate(sources, split_sentences=False, **kwargs)
    outputs = {int(x[2:].split()[0]): x.split("\t")[2] for x in lines if x.startswith("D-")}
    assert [outputs[index] for index in range(len(sources))] == expected
    assert expected != translator.translate(sources, split_sentences=False)


def test_registered_strategy_can_edit_attention():
    @strategies.register_search_strategy("first_head")
    @dataclass
    class FirstHead(strategies.BeamSearch):
        def edit_attention(self, step, prefixes, weights):
            return strategies.broadcast_head(torch.zeros_like(prefixes), prefixes, weights)

    actual = get_tokens(generate([build_model()], beam=3, search_strategy="first_head"))
    assert actual != get_tokens(generate([build_model()], beam=3))
    with pytest.raises(UserError, match="--search-strategy first_head needs a Transformer"):
        strategies.build_strategy(SearchOptions(search_strategy="first_head"), head_count=0)


def test_built_in_strategies_are_selectable_by_name():
    assert SearchOptions(search_strategy="sampling") == SearchOptions(sampling=True)
    assert get_tokens(generate([build_model()], search_strategy="beam")) == get_tokens(
        generate([build_model()])
    )


def test_duplicate_name_raises():
    with pytest.raises(ValueError, match="'beam' is already registered"):
        strategies.register_search_strategy("beam")(strategies.Sampling)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"search_strategy": "bean"}, "bean is not registered; choose from .*banned_token, beam"),
        ({"sampling": True}, "--sampling and --search-strategy banned_token exclude each other"),
        ({"search_strategy_args": "{token: 4}"}, "must be a JSON object"),
        ({"search_strategy_args": "[4]"}, "must be a JSON object"),
        ({"search_strategy_args": {"tokn": 4}}, "does not accept .* keyword argument 'tokn'"),
        ({"search_strategy": None, "search_strategy_args": "{}"}, "no effect without"),
        ({"search_strategy": "diversity_rate"}, "pass --diversity-rate instead"),
    ],
)
def test_invalid_strategy_options_raise(translator, options, message):
    with pytest.raises(UserError, match=message):
        translator.translate("One.", **{"search_strategy": "banned_token"} | options)
