"""Small seeded models of each family, built and saved by `transformers`."""

import io
import json
import random
from dataclasses import dataclass
from functools import cache

import sentencepiece
import tokenizers
import torch
import transformers


def generate_lines(syllables, seed):
    rng = random.Random(seed)
    words = ["".join(rng.choices(syllables, k=rng.randint(1, 3))) for _ in range(40)]
    return [" ".join(rng.choices(words, k=rng.randint(2, 5))) + "." for _ in range(60)]


SOURCE_LINES = generate_lines(["the", "fi", "ng", "wo", "st", "ar", "1"], 0)
TARGET_LINES = generate_lines(["sch", "ü", "ein", "ka", "ge", "ar", "2"], 1)
NEW_LINES = generate_lines(["ɨ", "kɨ", "wa", "ñe", "tsi"], 2)  # of a language that no model has
# Normalization (a ligature, a full-width digit, a spacing accent), unknown characters, and ▁.
HARD_LINES = ["ﬁng １ar´ ü", "the 猫猫 wo😀", "st▁ar \u200b ka"]

NLLB_CODES = ["deu_Latn", "eng_Latn", "spa_Latn", "zho_Hans", "zho_Hant"]
SHAPE = {
    "d_model": 16,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_ffn_dim": 24,
    "decoder_ffn_dim": 20,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "max_position_embeddings": 64,
}


@dataclass(frozen=True)
class Variant:
    """A model type with a tokenizer class, and the model's codes for English and German."""

    model_type: str
    build_tokenizer: object
    source_lang: str = "en"
    target_lang: str = "de"


@cache
def train_sentencepiece(model_type, *sides):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(line for side in sides for line in (SOURCE_LINES, TARGET_LINES)[side]),
        model_writer=model,
        model_type=model_type,
        vocab_size=50 * len(sides),
        hard_vocab_limit=False,
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


def write_sentencepiece(path, model_type, *sides):
    """Write a model of the given `sides` (0: source, 1: target), and return its ordinary pieces."""
    path.write_bytes(train_sentencepiece(model_type, *sides))
    processor = sentencepiece.SentencePieceProcessor(str(path))
    return processor.id_to_piece(list(range(3, len(processor))))


def write_token_ids(path, tokens):
    path.write_text(json.dumps({token: i for i, token in enumerate(dict.fromkeys(tokens))}))
    return str(path)


def build_marian_tokenizer(directory, language_tokens=(), is_separate=False):
    source = write_sentencepiece(directory / "source.spm", "unigram", 0)
    target = write_sentencepiece(directory / "target.spm", "unigram", 1)
    files = {}
    if is_separate:
        specials = ["</s>", "<unk>", "<pad>"]
        files["vocab"] = write_token_ids(directory / "vocab.json", specials + source)
        target_path = directory / "target_vocab.json"
        files["target_vocab_file"] = write_token_ids(target_path, specials + target)
    else:
        tokens = ["</s>", "<unk>", *language_tokens, *sorted(source + target), "<pad>"]
        files["vocab"] = write_token_ids(directory / "vocab.json", tokens)
    return transformers.MarianTokenizer(
        str(directory / "source.spm"),
        str(directory / "target.spm"),
        source_lang="en",
        target_lang="gmw" if language_tokens else "de",
        separate_vocabs=is_separate,
        **files,
    )


def build_m2m_100_tokenizer(directory):
    path = directory / "sentencepiece.bpe.model"
    tokens = ["<s>", "<pad>", "</s>", "<unk>", *sorted(write_sentencepiece(path, "bpe", 0, 1))]
    return transformers.M2M100Tokenizer(
        write_token_ids(directory / "vocab.json", tokens), str(path)
    )


def convert_sentencepiece(class_name, model_type, **options):
    def build_tokenizer(directory):
        write_sentencepiece(directory / "sentencepiece.bpe.model", model_type, 0, 1)
        return getattr(transformers, class_name).from_pretrained(directory, **options)

    return build_tokenizer


def build_bart_tokenizer(directory):
    backend = tokenizers.ByteLevelBPETokenizer()
    specials = ["<s>", "<pad>", "</s>", "<unk>"]
    lines = SOURCE_LINES + TARGET_LINES
    backend.train_from_iterator(lines, 330, show_progress=False, special_tokens=specials)
    backend.save_model(str(directory))
    return transformers.BartTokenizer.from_pretrained(directory)


VARIANTS = {
    "marian": Variant("marian", build_marian_tokenizer),
    "marian_multilingual": Variant(
        "marian", lambda path: build_marian_tokenizer(path, [">>nld<<", ">>deu<<"]), "en", "deu"
    ),
    "marian_separate": Variant("marian", lambda path: build_marian_tokenizer(path, (), True)),
    "m2m_100": Variant("m2m_100", build_m2m_100_tokenizer),
    "nllb": Variant(
        "m2m_100",
        convert_sentencepiece("NllbTokenizer", "bpe", extra_special_tokens=NLLB_CODES),
        "eng_Latn",
        "deu_Latn",
    ),
    "mbart": Variant("mbart", convert_sentencepiece("MBartTokenizer", "unigram"), "en_XX", "de_DE"),
    "mbart50": Variant(
        "mbart", convert_sentencepiece("MBart50Tokenizer", "unigram"), "en_XX", "de_DE"
    ),
    "bart": Variant("bart", build_bart_tokenizer),
}


def save_published_model(name, directory):
    """Save the variant `name` with random weights, biases and layer norms."""
    variant = VARIANTS[name]
    directory.mkdir()
    tokenizer = variant.build_tokenizer(directory)
    token_ids = tokenizer.get_vocab() | getattr(tokenizer, "lang_token_to_id", {})
    options = {"vocab_size": max(token_ids.values()) + 1}
    if variant.model_type == "marian":
        options |= {"activation_function": "swish", "scale_embedding": True}
        options |= dict.fromkeys(["pad_token_id", "decoder_start_token_id"], token_ids["<pad>"])
    elif variant.model_type == "m2m_100":
        options["vocab_size"] += 2  # The published models have rows without a token.
    if name == "marian_separate":
        options["share_encoder_decoder_embeddings"] = False
        options["decoder_vocab_size"] = len(tokenizer.target_encoder)
    config = transformers.AutoConfig.for_model(variant.model_type, **SHAPE, **options)
    torch.manual_seed(0)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    with torch.no_grad():
        for key, weight in model.named_parameters():
            if weight.requires_grad:
                weight.add_(torch.randn_like(weight) * (0.1 if "shared" in key else 0.4))
        if variant.model_type != "m2m_100":
            model.final_logits_bias.normal_(std=0.1)
    model.generation_config.update(num_beams=4, no_repeat_ngram_size=2, max_length=12, min_length=5)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


class Reference:
    """The results of `transformers` for the model in `directory`, in a variant's direction."""

    def __init__(self, directory, name):
        self.name = name
        self.variant = VARIANTS[name]
        self.model = transformers.AutoModelForSeq2SeqLM.from_pretrained(directory).eval()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
        if hasattr(self.tokenizer, "src_lang"):
            self.tokenizer.src_lang = self.variant.source_lang
            self.tokenizer.tgt_lang = self.variant.target_lang

    def encode_source(self, line):
        prefix = ">>deu<< " if self.name == "marian_multilingual" else ""
        return self.tokenizer(prefix + line).input_ids

    def encode_decoder_input(self, line):
        labels = self.tokenizer(text_target=line).input_ids
        if self.name == "mbart":  # The labels end in the language token, which starts the decoder.
            return [labels[-1], *labels[:-2]]
        start_id = self.model.config.decoder_start_token_id
        return [self.tokenizer.eos_token_id if start_id is None else start_id, *labels[:-1]]

    def compute_logits(self, source, target):
        with torch.no_grad():
            return self.model(
                input_ids=torch.tensor([self.encode_source(source)]),
                decoder_input_ids=torch.tensor([self.encode_decoder_input(target)]),
            ).logits[0]

    def generate_greedily(self, line):
        """Return the ids after the decoder's start token, under the model's other settings."""
        start_id, *forced_ids = self.encode_decoder_input("")
        output = self.model.generate(
            torch.tensor([self.encode_source(line)]),
            num_beams=1,
            decoder_start_token_id=start_id,
            forced_bos_token_id=forced_ids[0] if forced_ids else None,
            forced_eos_token_id=self.tokenizer.eos_token_id,
            suppress_tokens=[self.tokenizer.pad_token_id],
        )
        return output[0, 1:].tolist()

    def list_symbols(self, side):
        """Return the token of each embedding row as our dictionary spells it, or None."""
        token_ids = self.tokenizer.get_vocab() | getattr(self.tokenizer, "lang_token_to_id", {})
        if side == "target":
            token_ids = getattr(self.tokenizer, "target_encoder", token_ids)
        tokens = {index: token.replace("Ġ", "▁") for token, index in token_ids.items()}
        return [tokens.get(index) for index in range(max(tokens) + 3)]
