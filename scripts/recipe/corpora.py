"""Find or download one of the corpora in corpora.yaml, and print a digest of its files."""

import argparse
import gzip
import hashlib
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import yaml
lazy import pooch

from fairseq_ext.errors import UserError
from fairseq_ext.utils.atomic_io import write_atomically

CATALOG_PATH = Path(__file__).with_suffix(".yaml")
DEFAULT_HOST = "https://raw.githubusercontent.com"
MIRROR_VARIABLE = "FAIRSEQ_EXT_MIRROR"  # the URL of another host that serves the same paths
TIMEOUT_SECONDS = 60


def ensure_corpus(corpus: dict[str, Any], directory: Path, download: bool) -> None:
    """Check that `directory` has the files of `corpus`, an entry of corpora.yaml.

    Missing files are downloaded if `download` is true, and are an error otherwise.
    """
    missing = [name for name in corpus["files"] if not (directory / name).is_file()]
    if missing and "description" in corpus:
        location = f"FOLDER/{directory.name} and pass --data FOLDER" if download else directory
        raise UserError(
            f"this corpus has no direct download: put {', '.join(missing)} in {location}. "
            f"They contain {corpus['description']}"
        )
    if missing and not download:
        raise UserError(f"{directory / missing[0]} is missing: add it, or omit --data to download")
    for name in missing:
        download_file(corpus["origin"], corpus["files"][name], directory / name)


def download_file(origin: str, entry: dict[str, str], path: Path) -> None:
    """Download the file of a catalog `entry`, verify it, and store it in the format of `path`."""
    remote_name = entry.get("from", path.name)
    url = f"{os.environ.get(MIRROR_VARIABLE, DEFAULT_HOST).rstrip('/')}/{origin}/{remote_name}"
    print(f"downloading {url}", file=sys.stderr)
    pooch.get_logger().setLevel("WARNING")
    with tempfile.TemporaryDirectory() as cache:
        try:
            retrieved = pooch.retrieve(
                url,
                known_hash=f"sha256:{entry['sha256']}",
                path=cache,
                downloader=pooch.HTTPDownloader(timeout=TIMEOUT_SECONDS, chunk_size=1 << 16),
                processor=pooch.Unzip([path.stem]) if remote_name.endswith(".zip") else None,
            )
        except OSError as error:
            raise UserError(f"cannot download {url} ({error}): try again, or pass --data") from None
        except ValueError:
            raise UserError(f"{url} failed its SHA-256 check: try again, or pass --data") from None
        content = Path(retrieved[0] if remote_name.endswith(".zip") else retrieved).read_bytes()
    if path.suffix == ".gz" and not remote_name.endswith(".gz"):
        content = gzip.compress(content, mtime=0)
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path) as file:
        file.write(content)


def compute_digest(paths: list[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:16]


def main() -> None:
    catalog = yaml.safe_load(CATALOG_PATH.read_bytes())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=catalog)
    parser.add_argument("data", type=Path, help="the directory that contains all corpora")
    parser.add_argument("--download", action="store_true", help="download missing files")
    args = parser.parse_args()
    corpus = catalog[args.name]
    directory = args.data / corpus.get("directory", args.name)
    try:
        ensure_corpus(corpus, directory, args.download)
        print("digest", compute_digest([directory / name for name in corpus["files"]]))
    except (UserError, OSError) as error:
        sys.exit(f"{args.name}: error: {error}")


if __name__ == "__main__":
    main()
