import pytest
from fairseq import options

from fairseq_ext.config import arguments
from fairseq_ext.patches.patching import unpatched
from fairseq_ext.training import entry_point
from tests.harness import FLAGS

TRAIN = ["train", "DATA", *FLAGS, "--no-save", "--max-update=1"]
SAMPLING = ["--bpe=sentencepiece", "--sentencepiece-model=m", "--sentencepiece-enable-sampling"]


def remove_flag(flag):
    return [argument for argument in TRAIN if not argument.startswith(flag)]


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["train", "nowhere", *FLAGS, "--no-save"], "nowhere: no such data directory"),
        ([*TRAIN, "--max-token", "9"], "unknown flag --max-token; did you mean --max-tokens?"),
        ([*TRAIN, "--arch=transfomer"], "unknown --arch transfomer; did you mean transformer?"),
        ([*TRAIN, "--criterion=mine"], "unknown --criterion mine (for a plugin, pass its"),
        (remove_flag("--arch"), "pass --arch"),
        (remove_flag("--batch-size"), "no batch size"),
        (remove_flag("--optimizer"), "no optimizer"),
        ([*TRAIN, "--lr-scheduler=polynomial_decay", "--total-num-update=0"], "set --max-update"),
        ([*TRAIN, "--maximize-best-checkpoint-metric"], "with the highest loss"),
        ([*TRAIN, *SAMPLING], "--sentencepiece-enable-sampling has no effect in training"),
        (["train", "a:b", *FLAGS, "--no-save"], "a:b, or its colon-separated part a: no such"),
        ([*TRAIN, "--valid-subset=dev"], "dev"),
        ([*TRAIN, "--restore-file=gone.pt"], "gone.pt: no such checkpoint"),
        ([*TRAIN, "--finetune-from-model=gone.pt"], "gone.pt: no such checkpoint"),
        ([*TRAIN, "--restore-file", "MODEL", "--decoder-layers=2"], "a model of another shape"),
        ([*TRAIN, "--restore-file", "MODEL", "--optimizer=sgd"], "--reset-optimizer"),
        ([*TRAIN, "--distributed-world-size=2"], "torchrun --nproc-per-node 2"),
        (["generate", "DATA"], "pass --path"),
        (["generate", "DATA", "--path=gone.pt"], "gone.pt: no such checkpoint"),
        (["generate", "DATA", "--path", "MODEL", "--shard-id=1"], "below --num-shards 1"),
        (["preprocess", "--train-pref=x"], "did you mean --trainpref?"),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0],
)
def test_user_error_is_one_line(command, data, trained, argv, message):
    paths = {"DATA": data, "MODEL": trained}
    assert message in command(*(paths.get(word, word) for word in argv)).get_error_line()


def test_fairseq_ignores_missing_restore_file(command, data):
    flags = [data, *TRAIN[2:], "--restore-file=gone.pt"]
    assert command("train", *flags, without=[entry_point.call_main]).status == 0


def test_help_lists_task_and_model_flags(command):
    flags = ["--task=dual", "--arch=lstm_reconstructor", "-h"]
    expected = {"--reverse-model", "--encoder-hidden-size"}
    assert expected <= set(command("train", *flags).assert_success().output.split())
    unpatched_run = command("train", *flags, without=[arguments.process_arguments])
    assert not expected & set(unpatched_run.assert_success().output.split())


@pytest.mark.parametrize("name", ["train", "generate", "interactive", "validate", "eval-lm"])
def test_help_needs_no_other_argument(command, name):
    assert "--user-dir" in command(name, "--help").assert_success().output


def test_bug_keeps_traceback(command, data):
    assert "Traceback" in command("train", data, before=lambda: 1 / 0).output


def test_bf16_does_not_imply_tpu():
    def parse_arguments():
        argv = ["data", *FLAGS, "--bf16"]
        return options.parse_args_and_arch(options.get_training_parser(), argv)

    assert not parse_arguments().tpu
    with unpatched():
        assert parse_arguments().tpu


def test_shard_flags_select_rank_and_results_path():
    def parse_shard():
        argv = ["data", "--num-shards=3", "--shard-id=1", "--results-path=out"]
        args = options.parse_args_and_arch(options.get_generation_parser(), argv)
        return args.distributed_world_size, args.distributed_rank, args.results_path

    assert parse_shard() == (3, 1, "out/shard1")
    with unpatched():
        assert parse_shard() == (1, 0, "out")
