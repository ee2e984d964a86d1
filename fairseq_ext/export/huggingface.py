"""Convert a Transformer to the format of Hugging Face `transformers`."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

from fairseq.models import BaseFairseqModel
lazy from safetensors.torch import save_file

from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.corpus.tokenizers import SubwordTokenizer
from fairseq_ext.errors import UserError
from fairseq_ext.export import generation
from fairseq_ext.export.ctranslate import find_nonstandard_feature
from fairseq_ext.export.huggingface_tokenizer import order_symbols, write_tokenizer
from fairseq_ext.export.transformers_library import import_transformers
from fairseq_ext.inference.defaults import read_default_options
from fairseq_ext.models.pretrained.families import MARIAN, Family, Options, find_family
from fairseq_ext.models.pretrained.weights import (
    OUTPUT_BIAS,
    export_weights,
    infer_embedding_options,
)
from fairseq_ext.models.vocabulary_growth import extend_weights, map_rows


def write_huggingface(model: BaseFairseqModel, directory: DataFolder, destination: Path) -> None:
    """Write `model` with its tokenizer and generation config, for `from_pretrained`.

    Args:
        model: A Transformer of one of the families that `fairseq-ext import` reads.
        directory: Its model directory, opened in the direction that the tokenizer defaults to.
        destination: The directory to write, which may be that of `directory`.
    """
    if feature := find_nonstandard_feature(model, directory):
        _reject(feature)
    options = _collect_options(model)
    family = _select_family(options, directory)
    transformers = import_transformers("--format huggingface")

    source_order = order_symbols(directory, directory.source)
    target_order = order_symbols(directory, directory.target)
    if source_order.index("<pad>") != target_order.index("<pad>"):  # The config has one id.
        source_order, target_order = directory.source.symbols, directory.target.symbols
    weights = extend_weights(
        model.state_dict(),
        map_rows(directory.source.symbols, source_order),
        map_rows(directory.target.symbols, target_order),
    )
    save_file(export_weights(family, weights), destination / "model.safetensors", {"format": "pt"})

    token_ids = _collect_token_ids(target_order, options["start_symbol"])
    is_tied = infer_embedding_options(weights)["share_all_embeddings"]
    config = family.export_config(options) | token_ids
    config |= {"vocab_size": len(source_order), "tie_word_embeddings": is_tied}
    if family is MARIAN:
        config["decoder_vocab_size"] = len(target_order)
        config["share_encoder_decoder_embeddings"] = is_tied
    transformers.AutoConfig.for_model(family.model_type, **config).save_pretrained(destination)

    settings = read_default_options(directory.path)
    if names := generation.list_unsupported_options(settings):
        print(f"transformers has no equivalent of {', '.join(names)}", file=sys.stderr)
    generation_config = generation.export_settings(
        settings, options["max_target_positions"], len(directory.target_prefix)
    )
    generation_config["bad_words_ids"] = [[token_ids["pad_token_id"]]]
    for index in directory.target_prefix:
        symbol = directory.target.symbols[index]
        generation_config["forced_bos_token_id"] = target_order.index(symbol)
    if generation_config["num_beams"] == 1:  # transformers rejects it without a beam.
        del generation_config["length_penalty"]
    transformers.GenerationConfig(**generation_config, **token_ids).save_pretrained(destination)
    write_tokenizer(directory, source_order, target_order, options["start_symbol"], destination)


def _collect_options(model: BaseFairseqModel) -> Options:
    """Return the options that `model` was built with, under their flat names."""
    cfg = model.cfg
    options = dict(vars(cfg))
    for stack in "encoder", "decoder":
        section = getattr(cfg, stack)
        options |= {f"{stack}_{key}": value for key, value in asdict(section).items()}
    options["max_source_positions"] = model.encoder.max_positions()
    options["max_target_positions"] = model.decoder.max_positions()
    options["output_bias"] = OUTPUT_BIAS in model.state_dict()
    options["start_symbol"] = options.get("start_symbol") or "</s>"
    return options


def _select_family(options: Options, directory: DataFolder) -> Family:
    family = find_family(options)
    if family is None:
        _reject(
            "this combination of layer norms and positions, only those of an imported model and "
            "pre-norm layers with sinusoidal positions"
        )
    if not all(
        isinstance(vocabulary.tokenizer, SubwordTokenizer)
        for vocabulary in (directory.source, directory.target)
    ):
        _reject("a vocabulary without a subword model")
    if family is not MARIAN and directory.source.symbols != directory.target.symbols:
        _reject(f"separate vocabularies in a {family.name} model")
    if options["output_bias"] and not family.has_output_bias:
        _reject(f"--output-bias in a {family.name} model")
    if options["encoder_embed_dim"] != options["decoder_embed_dim"]:
        _reject("different --encoder-embed-dim and --decoder-embed-dim")
    has_position_tables = family.positions != "sinusoidal"
    if has_position_tables and options["max_source_positions"] != options["max_target_positions"]:
        _reject("different --max-source-positions and --max-target-positions")
    return family


def _collect_token_ids(symbols: list[str], start_symbol: str) -> dict[str, Any]:
    """Return the ids of the special tokens among `symbols`, under the keys of `transformers`."""
    return {
        "bos_token_id": symbols.index("<s>") if "<s>" in symbols else None,
        "pad_token_id": symbols.index("<pad>"),
        "eos_token_id": symbols.index("</s>"),
        "forced_eos_token_id": symbols.index("</s>"),
        "decoder_start_token_id": symbols.index(start_symbol),
    }


def _reject(feature: str) -> NoReturn:
    raise UserError(f"--format huggingface cannot express {feature}; export in the default format")
