"""scripts/recipe/corpora.py, against a file server on loopback."""

import gzip
import hashlib
import io
import zipfile

import pytest
import yaml

from fairseq_ext.errors import UserError
from scripts.recipe.corpora import CATALOG_PATH, ensure_corpus


@pytest.fixture
def corpus(mirror):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as writer:
        writer.writestr("about.txt", "another member")
        writer.writestr("b.txt", "zipped")
    contents = {"a.txt": b"plain", "b.zip": archive.getvalue(), "c.gz": gzip.compress(b"gzipped")}
    (mirror / "origin").mkdir(exist_ok=True)
    files = {}
    for name, content in contents.items():
        (mirror / "origin" / name).write_bytes(content)
        files[f"{name[0]}.txt.gz"] = {"from": name, "sha256": hashlib.sha256(content).hexdigest()}
    return {"origin": "origin", "files": files}


def test_downloads_are_stored_gzipped(corpus, tmp_path):
    ensure_corpus(corpus, tmp_path, download=True)
    actual = {path.name: gzip.decompress(path.read_bytes()) for path in tmp_path.iterdir()}
    assert actual == {"a.txt.gz": b"plain", "b.txt.gz": b"zipped", "c.txt.gz": b"gzipped"}


def test_failed_download_writes_nothing(corpus, mirror, tmp_path):
    directory = tmp_path / "corpus"
    with pytest.raises(UserError, match="is missing"):
        ensure_corpus(corpus, directory, download=False)
    (mirror / "origin/a.txt").write_bytes(b"plai")
    with pytest.raises(UserError, match="failed its SHA-256 check"):
        ensure_corpus(corpus, directory, download=True)
    (mirror / "origin/a.txt").unlink()
    with pytest.raises(UserError, match=r"cannot download http://127\.0\.0\.1.*404"):
        ensure_corpus(corpus, directory, download=True)
    assert not directory.exists()


def test_catalog_matches_real_corpora(shared):
    for name, corpus in yaml.safe_load(CATALOG_PATH.read_bytes()).items():
        directory = shared / "data" / corpus.get("directory", name)
        if name == "americasnlp" and not directory.exists():  # It has no license to be copied.
            continue
        ensure_corpus(corpus, directory, download=False)
        if "origin" not in corpus:
            continue
        for local_name, entry in corpus["files"].items():
            remote_name = entry.get("from", local_name)
            if remote_name.endswith(".zip"):
                continue
            content = (directory / local_name).read_bytes()
            if remote_name != local_name:
                content = gzip.decompress(content)
            assert hashlib.sha256(content).hexdigest() == entry["sha256"], local_name
