import os
import subprocess
import sys

import pytest
from fairseq.data import Dictionary, indexed_dataset
from fairseq.file_chunker_utils import Chunker

from fairseq_ext.errors import UserError
from fairseq_ext.patches import data_files
from fairseq_ext.patches.patching import unpatched
from tests.harness import FLAGS, measure_weight_distance


def convert_data_directory(source_directory, output_directory, implementation):
    """Rewrite the toy corpus in the format of `--dataset-impl implementation`."""
    output_directory.mkdir()
    dictionary = Dictionary.load(str(source_directory / "dict.xx.txt"))
    for language in "xx", "yy":
        dictionary.save(str(output_directory / f"dict.{language}.txt"))
    for path in source_directory.glob("*.idx"):
        dataset = indexed_dataset.MMapIndexedDataset(str(path.with_suffix("")))
        sentences = [dataset[index] for index in range(len(dataset))]
        prefix = output_directory / path.stem
        if implementation == "raw":
            prefix.write_text("".join(f"{dictionary.string(tokens)}\n" for tokens in sentences))
        else:
            builder = indexed_dataset.make_builder(f"{prefix}.bin", implementation)
            for tokens in sentences:
                builder.add_item(tokens)
            builder.finalize(f"{prefix}.idx")
    return output_directory


@pytest.mark.parametrize("implementation", ["cached", "lazy", "raw"])
def test_every_format_trains_the_weights_of_mmap(command, data, trained, tmp_path, implementation):
    converted = convert_data_directory(data, tmp_path / "data", implementation)
    flags = ["-s=xx", "-t=yy", f"--dataset-impl={implementation}", f"--save-dir={tmp_path}"]
    command("train", converted, *FLAGS, *flags, "--max-epoch=1").assert_success()
    assert measure_weight_distance(tmp_path / "checkpoint_last.pt", trained) == 0


def test_cached_dataset_is_readable_before_prefetch(data, tmp_path):
    converted = convert_data_directory(data, tmp_path / "data", "cached")
    dataset = indexed_dataset.make_dataset(str(converted / "test.xx-yy.xx"), "cached", True)
    expected = indexed_dataset.MMapIndexedDataset(str(data / "test.xx-yy.xx"))
    with unpatched(data_files.read_uncached_sentence), pytest.raises(KeyError):
        dataset[3]
    dataset.prefetch([1])
    assert dataset[3].equal(expected[3])
    assert dataset[1].equal(expected[1])


def test_forked_reader_does_not_move_the_file_offset_of_its_parent(data, tmp_path):
    converted = convert_data_directory(data, tmp_path / "data", "lazy")

    def measure_offset_change():
        dataset = indexed_dataset.make_dataset(str(converted / "test.xx-yy.xx"), "lazy")
        dataset[0]
        offset = dataset.data_file.tell()
        if not (pid := os.fork()):
            try:
                dataset[9]
            finally:
                os._exit(0)
        os.waitpid(pid, 0)
        return dataset.data_file.tell() - offset

    assert measure_offset_change() == 0
    with unpatched(data_files.reopen_after_fork):
        assert measure_offset_change() > 0


def test_repeated_word_in_srcdict_is_a_one_line_error(command, tmp_path):
    path = tmp_path / "words.txt"
    path.write_text("cat 3\ndog 2\n\ncat 1\n")
    flags = ["-s=xx", "--only-source", f"--srcdict={path}", f"--destdir={tmp_path}/out"]
    message = command("preprocess", *flags).get_error_line()
    assert f"{path}, line 4: the word 'cat' is already on line 1" in message

    path.write_text("cat 3\ncat 1\n")
    with unpatched(data_files.read_dictionary_file), pytest.raises(RuntimeError):
        Dictionary.load(str(path))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"cat 3\n<unk> 1\n", "line 2: '<unk>' is a special symbol"),
        (b"cat 3\ncat 2 #fairseq:overwrite\ndog\t1\n", "line 3: expected a word, a space and a"),
        (b"caf\xe9 3\n", "is not UTF-8"),
    ],
)
def test_invalid_dictionary_names_the_cause(tmp_path, content, message):
    (tmp_path / "dict.txt").write_bytes(content)
    with pytest.raises(UserError, match=message):
        Dictionary.load(str(tmp_path / "dict.txt"))


def test_byte_order_mark_and_blank_lines_change_no_symbol(tmp_path):
    path = tmp_path / "dict.txt"
    path.write_bytes("\ufeffcat 3\r\n\u2028 2\r\n".encode())
    with unpatched(data_files.read_dictionary_file):
        assert "cat" not in Dictionary.load(str(path))
    path.write_bytes(path.read_bytes() + b"\r\n")
    assert Dictionary.load(str(path)).symbols[4:] == ["cat", "\u2028"]


def test_lone_carriage_return_does_not_end_line(tmp_path):
    path = tmp_path / "train.xx"
    path.write_bytes(b"a\rb\r\nc\n")
    with unpatched(data_files.end_lines_at_line_feeds), Chunker(path, 0, 0) as lines:
        assert len(list(lines)) == 3
    with Chunker(path, 0, 0) as lines:
        assert [line.split() for line in lines] == [["a", "b"], ["c"]]


def test_preprocess_keeps_carriage_returns_aligned(tmp_path):
    """In a fresh process, whose multiprocessing start method no other test has set."""
    (tmp_path / "train.xx").write_bytes(b"a\rb\n" * 9)
    (tmp_path / "train.yy").write_bytes(b"c d\r\n" * 9)
    flags = ["-s", "xx", "-t", "yy", "--trainpref=train", "--workers=2"]
    command = [sys.executable, "-m", "fairseq_cli.preprocess", "--user-dir=fairseq_ext", *flags]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert (result.stdout + result.stderr).count("9 sents, 27 tokens") == 2
