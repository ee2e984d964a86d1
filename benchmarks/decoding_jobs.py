"""Decoding jobs. Each warms up on a data directory's `valid` split and is timed on `test`."""

import gc
import io
import logging
import re
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

from benchmarks.fixtures import LANGS
from benchmarks.workers import Trials, run_fairseq

TOKENIZER_FILE = "sentencepiece.bpe.model"
Options = dict[str, Any]  # by the names that fairseq and `Translator` share


def read_split(data: Path, split: str, lang: str = LANGS[0]) -> list[str]:
    return (data / f"{split}.{lang}").read_text(encoding="utf-8").splitlines()


def time_generate(trials: Trials, data: Path, model: Path, options: Options, *flags: Any) -> None:
    """Time `fairseq-generate` by the decoding speed that it logs."""
    log = BufferingHandler(capacity=1000)
    logging.getLogger("fairseq_cli.generate").addHandler(log)
    logging.getLogger("fairseq_cli.generate").setLevel(logging.INFO)
    search = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    command = [data, "--path", model / "model.pt", "--remove-bpe=sentencepiece", *flags]
    split = "valid"
    while True:
        with redirect_stdout(io.StringIO()) as printed:
            run_fairseq("generate", *command, *search, "--no-progress-bar", f"--gen-subset={split}")
        # The rate has more digits than the seconds do.
        (rate,) = re.findall(r"([\d.]+) sentences/s", log.buffer[-1].getMessage())
        results = re.findall(r"^D-(\d+)\t.*?\t(.*)$", printed.getvalue(), re.MULTILINE)
        lines = [" ".join(line.split()) for _, line in sorted(results, key=lambda hit: int(hit[0]))]
        gc.collect()  # Free this model before the next one is loaded.
        trials.report(len(read_split(data, split)) / float(rate), lines)
        split = "test"


def time_translator(
    trials: Trials, data: Path, model: Path, options: Options, is_unbatched: bool = False
) -> None:
    from fairseq_ext import Translator

    translate = partial(Translator.load(model).translate, **options)
    _time_translation(trials, data, _unbatch(translate) if is_unbatched else translate)


def time_hub(trials: Trials, data: Path, model: Path, options: Options) -> None:
    import torch
    from fairseq.models.transformer import TransformerModel

    loaded = TransformerModel.from_pretrained(
        str(model), bpe="sentencepiece", required_batch_size_multiple=1, num_workers=0
    )
    loaded.to("cuda" if torch.cuda.is_available() else "cpu").eval()
    _time_translation(trials, data, _unbatch(partial(loaded.translate, **options)))


def time_ctranslate2(
    trials: Trials, data: Path, model: Path, options: Options, device: str, setting: list[int]
) -> None:
    _time_translation(trials, data, load_ctranslate2(model, options, device, *setting))


def load_ctranslate2(
    model: Path, options: Options, device: str, inter: int, intra: int, batch: int
) -> Callable[[list[str]], list[str]]:
    import ctranslate2
    import sentencepiece

    pieces = sentencepiece.SentencePieceProcessor(str(model / TOKENIZER_FILE))
    engine = ctranslate2.Translator(str(model), device, inter_threads=inter, intra_threads=intra)
    # CTranslate2's length limits count EOS, and fairseq's do not.
    limits = {"max_decoding_length": options["max_len_b"] + 1}
    use_vmap = options.get("shortlist", False)
    if "min_len" in options:
        limits["min_decoding_length"] = options["min_len"] + 1

    def translate(sentences: list[str]) -> list[str]:
        tokens = pieces.encode(sentences, return_type=str)
        results = engine.translate_batch(
            tokens, max_batch_size=batch, beam_size=options["beam"], use_vmap=use_vmap, **limits
        )
        return pieces.decode([result.hypotheses[0] for result in results])

    return translate


def compile_kernels(data: Path, model: Path) -> None:
    """Fill Numba's disk cache for large and small batches, so that no trial compiles."""
    from fairseq_ext import Translator

    loaded = Translator.load(model)
    sentences = read_split(data, "valid")
    options: Options
    for options in {}, {"generation_config": "fast"}, {"sampling_heads": True, "nbest": 5}:
        loaded.translate(sentences, **options)
        loaded.translate(sentences[0], **options)


def _unbatch(translate: Callable[[str], str]) -> Callable[[list[str]], list[str]]:
    return lambda sentences: list(map(translate, sentences))


def _time_translation(
    trials: Trials, data: Path, translate: Callable[[list[str]], list[str]]
) -> None:
    translate(read_split(data, "valid"))
    sentences = read_split(data, "test")
    trials.repeat(lambda: [" ".join(line.split()) for line in translate(sentences)])
