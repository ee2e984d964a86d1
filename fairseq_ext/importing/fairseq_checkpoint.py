"""Import a checkpoint that fairseq published, with the vocabulary files beside it."""

import shutil
from pathlib import Path

from fairseq_ext.checkpoints import write_checkpoint
from fairseq_ext.corpus.folder import read_unit
from fairseq_ext.corpus.manifest import Manifest, stage_directory
from fairseq_ext.errors import UserError
from fairseq_ext.importing.options import ImportOptions
from fairseq_ext.inference.model_files import MODEL_FILE
from fairseq_ext.legacy_checkpoints import convert_checkpoint

# The names of dictionaries, BPE codes and SentencePiece models in fairseq's archives.
_VOCABULARY_PATTERNS = (
    "dict*.txt",
    "*.model",
    "bpecodes*",
    "code",
    "*.code",
    "*.bpe",
    "encoder.json",
)


def import_fairseq_checkpoint(path: Path, options: ImportOptions) -> str:
    """Write the checkpoint `path` to --destdir as plain data, and return a description of it."""
    if options.trim_vocab or options.extend_vocab:
        raise UserError(
            f"--trim-vocab and --extend-vocab need a Hugging Face model, and {path} is a file"
        )
    if len(options.source_langs) > 1 or len(options.target_langs) > 1:
        raise UserError(f"{path} has one direction; pass one language to -s and to -t")
    state = convert_checkpoint(path)
    task = state["cfg"]["task"]
    source_lang = options.source_lang or getattr(task, "source_lang", None)
    target_lang = options.target_lang or getattr(task, "target_lang", None)
    if not (source_lang and target_lang):
        raise UserError(f"{path} does not record its languages; pass -s and -t")
    matches = (match for pattern in _VOCABULARY_PATTERNS for match in path.parent.glob(pattern))
    vocabulary_paths = sorted({match for match in matches if match.is_file()})
    with stage_directory(options.destdir, "export", options.overwrite) as staging:
        write_checkpoint(state, staging / MODEL_FILE)
        for vocabulary_path in vocabulary_paths:
            shutil.copyfile(vocabulary_path, staging / vocabulary_path.name)
        units = {lang: read_unit(staging, lang) for lang in (source_lang, target_lang)}
        Manifest(source_lang, target_lang, units).record_files(staging)
    names = ", ".join(vocabulary_path.name for vocabulary_path in vocabulary_paths)
    return f"{MODEL_FILE}, with {names or f'no dictionary, as {path.parent} has none'}"
