"""Write the run directories of a new format version: `python -m tests.stored.make_runs v2`.

An adversarial, a dual and a Muon run are stored with their optimizer state, together with the data
directory and the checkpoints that their commands name. Every path is relative to `VERSION/runs`.
"""

import json
import random
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from fairseq_ext import Translator
from fairseq_ext.checkpoints import read_checkpoint
from fairseq_ext.cli.main import main
from tests.stored.make import ENGLISH, GERMAN, TRANSFORMER, write_corpus

LAST_CHECKPOINT = "checkpoint_last.pt"
STORED_UPDATES = {"adversarial": 8, "dual": 8, "muon": 300}
RESUMED_UPDATES = 4

COMMON_FLAGS = (
    "--user-dir=fairseq_ext --optimizer=adam --clip-norm=1 --batch-size=50 --num-workers=0 "
    "--no-epoch-checkpoints --validate-interval=1000 --save-interval=1000 --log-format=simple"
)
PRETRAINING_FLAGS = (
    f"{COMMON_FLAGS} --lr=0.02 --lr-scheduler=inverse_sqrt --warmup-updates=60 --dropout=0 "
    "--no-save-optimizer-state"
)
LANGUAGE_MODEL_FLAGS = (
    f"{PRETRAINING_FLAGS} --task=language_modeling --arch=transformer_lm --sample-break-mode=eos "
    "--decoder-layers=1 --decoder-embed-dim=8 --decoder-ffn-embed-dim=8 "
    "--decoder-attention-heads=2 --max-update=20"
)
POLICY_GRADIENT_FLAGS = (
    f"{COMMON_FLAGS} --lr=0.001 --finetune-from-model=forward/{LAST_CHECKPOINT} "
    "--discriminator-dim=4 --discriminator-pretraining=3"
)

# The arguments of fairseq-train for the checkpoints that the stored runs start from.
PRETRAINING_ARGUMENTS = {
    "forward": f"data {TRANSFORMER} {PRETRAINING_FLAGS} --max-update=400",
    "reverse": f"data -s=de -t=en {TRANSFORMER} {PRETRAINING_FLAGS} --max-update=400",
    "lm.en": f"data/mono.en {LANGUAGE_MODEL_FLAGS}",
    "lm.de": f"data/mono.de {LANGUAGE_MODEL_FLAGS}",
}
# The command line of each stored run, with a placeholder for the number of updates.
RUN_COMMANDS = {
    "adversarial": (
        f"train data --task=adversarial {POLICY_GRADIENT_FLAGS} --save-dir=adversarial "
        "--max-update={max_update}"
    ),
    "dual": (
        f"train data --task=dual --discriminator=lstm {POLICY_GRADIENT_FLAGS} --save-dir=dual "
        f"--reverse-model=reverse/{LAST_CHECKPOINT} --source-lm=lm.en/{LAST_CHECKPOINT} "
        f"--target-lm=lm.de/{LAST_CHECKPOINT} --max-update={{max_update}}"
    ),
    "muon": (
        "hydra_train --config-dir=. --config-name=muon task.data=data checkpoint.save_dir=muon "
        "optimization.max_update={max_update}"
    ),
}
MUON_CONFIG = """\
defaults:
  - task: translation
  - model: transformer
  - criterion: label_smoothed_cross_entropy
  - optimizer: muon
  - lr_scheduler: inverse_sqrt
  - _self_

common: {user_dir: fairseq_ext, log_format: simple}
task: {eval_bleu: false}
model:
  encoder: {layers: 1, embed_dim: 16, ffn_embed_dim: 32, attention_heads: 2}
  decoder: {layers: 1, embed_dim: 16, ffn_embed_dim: 32, attention_heads: 2}
  dropout: 0
dataset: {batch_size: 50, num_workers: 0, validate_interval: 1000}
optimization: {lr: [0.02], clip_norm: 1}
lr_scheduler: {warmup_updates: 30}
checkpoint: {save_interval: 1000, no_epoch_checkpoints: true}
"""


def get_run_command(name, max_update):
    """Return the fairseq_cli module and the arguments that train run `name` to `max_update`."""
    return shlex.split(RUN_COMMANDS[name].format(max_update=max_update))


def translate_test_set(data_directory, checkpoint, source_lang, target_lang):
    translator = Translator.load(
        data_directory, checkpoint, source_lang=source_lang, target_lang=target_lang
    )
    sources = (data_directory / f"test.{source_lang}").read_text("utf-8").splitlines()
    return translator.translate(sources)


def run_fairseq(module, *arguments):
    subprocess.run([sys.executable, "-m", f"fairseq_cli.{module}", *arguments], check=True)


def prepare_data():
    write_corpus(Path())
    rng = random.Random(1)
    for language, words in ("en", ENGLISH), ("de", GERMAN):
        lines = [" ".join(rng.choices(words, k=5)).capitalize() + ".\n" for _ in range(60)]
        Path(f"mono.{language}").write_text("".join(lines), encoding="utf-8")
    arguments = [f"--{split}={split}" for split in ("train", "valid", "test")]
    arguments += ["--source-mono=mono.en", "--target-mono=mono.de"]
    assert not main(["prepare", "-s=en", "-t=de", "--unit=word", *arguments, "--destdir=data"])


def store_run(name, output_directory):
    """Copy a run directory, replacing this machine's path and host name in its text files."""
    shutil.copytree(name, output_directory / name)
    for path in (output_directory / name).iterdir():
        if path.suffix != ".pt":
            text = path.read_text("utf-8").replace(str(Path.cwd()), "/experiment")
            path.write_text(text.replace(socket.gethostname(), "localhost"), encoding="utf-8")


def make_runs(output_directory):
    prepare_data()
    shutil.copytree("data", output_directory / "data")
    Path("muon.yaml").write_text(MUON_CONFIG, encoding="utf-8")
    shutil.copy("muon.yaml", output_directory)
    for name, arguments in PRETRAINING_ARGUMENTS.items():
        run_fairseq("train", *arguments.split(), f"--save-dir={name}")
        (output_directory / name).mkdir()
        shutil.copy(Path(name, LAST_CHECKPOINT), output_directory / name)

    expected = {}
    for name, update_count in STORED_UPDATES.items():
        run_fairseq(*get_run_command(name, update_count))
        store_run(name, output_directory)
        checkpoint = Path(name, LAST_CHECKPOINT)
        expected[name] = {"en-de": translate_test_set(Path("data"), checkpoint, "en", "de")}
        if name == "dual":
            expected[name]["de-en"] = translate_test_set(Path("data"), checkpoint, "de", "en")
        run_fairseq(*get_run_command(name, update_count + RESUMED_UPDATES))
        expected[name]["resumed_loss"] = read_checkpoint(checkpoint)["extra_state"]["val_loss"]
    text = json.dumps(expected, ensure_ascii=False, indent=1)
    (output_directory / "expected.json").write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    runs_directory = Path(__file__).resolve().parent / sys.argv[1] / "runs"
    runs_directory.mkdir()
    with tempfile.TemporaryDirectory() as temporary_directory, chdir(temporary_directory):
        make_runs(runs_directory)
