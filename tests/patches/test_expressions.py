import random
import re
import shutil

import pytest
from fairseq import utils

from fairseq_ext.errors import UserError
from fairseq_ext.patches import expressions
from fairseq_ext.patches.patching import unpatched
from tests.harness import FLAGS

MULTILINGUAL_MODELS = {
    "multilingual_translation": [*FLAGS, "--arch=multilingual_transformer"],
    "translation_multi_simple_epoch": [
        *["--arch=lstm", "--encoder-embed-dim=8", "--decoder-embed-dim=8"],
        *["--decoder-out-embed-dim=8", "--optimizer=adam", "--lr=0.1", "--batch-size=8"],
    ],
}


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("2*[(16,3)]", [(16, 3), (16, 3)]),
        ("[(5, 3)] * 2 + [(7, 1)]", [(5, 3), (5, 3), (7, 1)]),
        (" [(2 * 256, 3), (2**10, 7 // 2)]", [(512, 3), (1024, 3)]),
        ("(1 - 1 / 4, -2)", (0.75, -2)),
        ("{'main': ('src', None)}", {"main": ("src", None)}),
    ],
)
def test_literals_and_arithmetic_are_evaluated(expression, expected):
    assert utils.eval_str_dict(expression) == expected


def test_random_layer_specifications_match_python():
    rng = random.Random(0)
    for _ in range(200):
        terms = []
        for _ in range(rng.randint(1, 3)):
            width = f"{rng.randint(1, 9)} {rng.choice(['+', '-', '*', '//', '**'])} 3"
            factors = rng.sample([f"[({width}, 3)]", str(rng.randint(0, 20))], 2)
            terms.append(" * ".join(factors))
        expression = " + ".join(terms)
        assert utils.eval_str_dict(expression) == eval(expression)


@pytest.mark.parametrize(
    "expression",
    ["[0] * 9999 * 9999", "9999 * [9999 * [0]]", "9**9**9", "1 / 0", "[1] + 1", "[len('')]", "[1"],
)
def test_code_and_oversized_values_are_rejected(expression):
    with pytest.raises(UserError, match="not plain data"):
        utils.eval_str_list(expression)


def test_eval_bool_preserves_an_evaluated_value():
    values = [True, False, "True", "0", None]
    assert [utils.eval_bool(value) for value in values] == [True, False, True, False, False]
    with unpatched(expressions.evaluate_data):
        assert utils.eval_bool(True) is False


@pytest.mark.parametrize("task", MULTILINGUAL_MODELS)
def test_multilingual_task_trains_validates_and_generates(command, data, tmp_path, task):
    data = shutil.copytree(data, tmp_path / "data")
    flags = [data, f"--task={task}", "--lang-pairs=xx-yy", "--log-format=simple", "--num-workers=0"]
    training = command(
        "train", *flags, *MULTILINGUAL_MODELS[task], "--max-epoch=1", f"--save-dir={tmp_path}"
    )
    expected_loss = re.search(r"subset \| .*?\bloss (\S+)", training.assert_success().output)[1]

    flags += [f"--path={tmp_path}/checkpoint_last.pt", "--batch-size=8"]
    assert f" loss {expected_loss} " in command("validate", *flags).assert_success().output
    generation = command("generate", *flags, "-s=xx", "-t=yy", "--beam=1", "--max-len-b=3")
    assert len(re.findall(r"^H-", generation.assert_success().output, re.MULTILINE)) == 19
