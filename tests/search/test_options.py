import pytest

from fairseq_ext.errors import UserError
from fairseq_ext.search.options import CONFIGS, SearchOptions


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"beem": 3}, "did you mean beam"),
        ({"beam": "3"}, "beam must be a whole number"),
        ({"beam": 0}, "--beam must be above 0"),
        ({"temperature": float("nan")}, "--temperature must be above 0"),
        ({"sampling_heads_k": 2}, "no effect without --sampling-heads"),
        ({"sampling_topk": 5}, "no effect without --sampling"),
        ({"sampling": True, "sampling_topp": 90}, r"must be in \(0, 1\]"),
        ({"sampling": True, "sampling_heads": True}, "exclude each other"),
        ({"diverse_beam_groups": 2}, "must divide the beam size, 5"),
        ({"min_len": 9, "max_len_b": 5}, "--min-len 9 exceeds"),
        ({"sampling_heads": True, "beam": 200, "nbest": 200}, "limit is 10,000"),
    ],
)
def test_invalid_options_raise(values, message):
    with pytest.raises(UserError, match=message):
        SearchOptions.from_mapping(values)


@pytest.mark.parametrize("name", [path.stem for path in CONFIGS.glob("*.yaml")])
def test_options_override_packaged_configs(name):
    assert SearchOptions.from_mapping({"nbest": 10}, name).nbest == 10


def test_config_file_accepts_flag_spelling(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_bytes("sampling-heads: true\r\n--nbest: 3\r\n".encode("utf-16"))
    assert SearchOptions.from_mapping({}, str(path)) == SearchOptions(sampling_heads=True, nbest=3)
    path.write_text("nbset: 3")
    with pytest.raises(UserError, match=r"mine\.yaml: nbset .* did you mean nbest"):
        SearchOptions.from_mapping({}, str(path))
