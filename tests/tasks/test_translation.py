"""The translation task: users' overrides, validation BLEU, and text without spaces."""

from argparse import Namespace
from pathlib import Path

import pytest
import sacrebleu
import torch
from fairseq import checkpoint_utils, search
from fairseq.data import Dictionary, data_utils
from fairseq.sequence_generator import SequenceGenerator

from fairseq_ext.errors import UserError
from fairseq_ext.tasks.translation import TranslationConfig, TranslationTask

STORED = Path(__file__).parent.parent / "stored" / "v1"


def build_task(task_class=TranslationTask, **config_values):
    """Return a task with validation BLEU, its model, and the validation set as one batch."""
    cfg = TranslationConfig(
        data=str(STORED / "plain"),
        source_lang="en",
        target_lang="de",
        eval_bleu=True,
        **config_values,
    )
    cfg.dataset_impl, cfg.train_subset, cfg.required_seq_len_multiple = "mmap", "train", 1
    cfg.seed, cfg.bf16 = 1, False
    task = task_class.setup_task(cfg)
    (model,), _ = checkpoint_utils.load_model_ensemble([str(STORED / "transformer.pt")], task=task)
    task.load_dataset("valid")
    dataset = task.dataset("valid")
    return task, model.eval(), dataset.collater([dataset[i] for i in range(len(dataset))])


def validate(task, model, batch):
    return task._inference_with_bleu(task.sequence_generator, batch, model)


def translate_line(task, model, line, **options):
    """Make the calls of fairseq-interactive."""
    bpe = task.build_bpe(None)
    (row,), _ = task.get_interactive_tokens_and_lengths([line], bpe.encode)
    sample = {"net_input": {"src_tokens": row[None], "src_lengths": torch.tensor([len(row)])}}
    generator = task.build_generator([model], Namespace(**options))
    tokens = task.inference_step(generator, [model], sample)[0][0]["tokens"]
    task.end_interactive_input()
    return bpe.decode(task.target_dictionary.string(tokens))


class OneTokenSearch(search.BeamSearch):
    """Ends every hypothesis after its first token."""

    def step(self, step, lprobs, *args):
        if step:
            lprobs[..., torch.arange(lprobs.shape[-1]) != self.eos] = -torch.inf
        return super().step(step, lprobs, *args)


class OneTokenGenerator(SequenceGenerator):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs | {"max_len_b": 1})


class AssignsSearch(TranslationTask):
    def build_generator(self, *args, **kwargs):
        generator = super().build_generator(*args, **kwargs)
        generator.search = OneTokenSearch(self.target_dictionary)
        return generator


class PassesGeneratorClass(TranslationTask):
    def build_generator(self, models, args):
        return super().build_generator(models, args, OneTokenGenerator)


class PassesGeneratorArgument(TranslationTask):
    def build_generator(self, models, args):
        return super().build_generator(models, args, extra_gen_cls_kwargs={"max_len": 2})


class ReplacesValidationGenerator(TranslationTask):
    def build_model(self, *args, **kwargs):
        model = super().build_model(*args, **kwargs)
        self.sequence_generator = OneTokenGenerator([model], self.target_dictionary)
        return model


class OverridesInferenceStep(TranslationTask):
    def inference_step(self, *args, **kwargs):
        results = super().inference_step(*args, **kwargs)
        return [[{"tokens": hypotheses[0]["tokens"][:1]}] for hypotheses in results]


@pytest.mark.parametrize(
    "task_class",
    [
        AssignsSearch,
        PassesGeneratorClass,
        PassesGeneratorArgument,
        ReplacesValidationGenerator,
        OverridesInferenceStep,
    ],
)
def test_validation_bleu_runs_task_override(task_class):
    task, model, batch = build_task(task_class)
    assert validate(task, model, batch).sys_len == batch["nsentences"]


def test_user_search_splits_sentences_and_rejects_extension_options():
    task, model, _ = build_task(AssignsSearch)
    assert translate_line(task, model, "One two. Six five.") == "Eins Sechs"
    with pytest.raises(UserError, match="--sampling-heads does not work with generator"):
        translate_line(task, model, "One.", sampling_heads=True)


def test_extra_encoder_input_reaches_the_model(monkeypatch):
    task, model, batch = build_task()
    forward, domains = model.encoder.forward, []

    def record_domain(*args, domain, **kwargs):
        domains.append(domain)
        return forward(*args, **kwargs)

    monkeypatch.setattr(model.encoder, "forward", record_domain)
    batch["net_input"]["domain"] = "news"
    validate(task, model, batch)
    assert domains == ["news"]


def test_user_setup_task_and_dictionary_run():
    class ReversingDictionary(Dictionary):
        def encode_line(self, line, **kwargs):
            return super().encode_line(" ".join(reversed(line.split())), **kwargs)

    class OwnSetup(TranslationTask):
        @classmethod
        def setup_task(cls, cfg):
            paths = (f"{cfg.data}/dict.{lang}.txt" for lang in ("en", "de"))
            return cls(cfg, *map(ReversingDictionary.load, paths))

    task, model, batch = build_task(OwnSetup)
    assert validate(task, model, batch).score == validate(*build_task()).score
    (row,), _ = task.get_interactive_tokens_and_lengths(["one two"], task.build_bpe(None).encode)
    assert row.tolist() == task.data_directory.encode_source(["two one"])[0]


def test_rewritten_row_is_translated_whole_with_warning(caplog):
    class PrependsToken(TranslationTask):
        def get_interactive_tokens_and_lengths(self, lines, encode_fn):
            rows, lengths = super().get_interactive_tokens_and_lengths(lines, encode_fn)
            return [torch.cat([row[:1], row]) for row in rows], lengths

    task, model, _ = build_task(PrependsToken)
    actual = translate_line(task, model, "One two. Six five.")
    assert "translated whole" in caplog.text
    assert actual != "Eins zwei. Sechs fünf."


def test_generator_uses_weights_updated_outside_optimizer_step():
    task, model, batch = build_task()
    assert validate(task, model, batch).score > 50
    for weight in model.parameters():
        weight.data.mul_(0.05)
    task.sequence_generator.options.max_len_b = 5
    assert validate(task, model, batch).score < 5


def test_validation_bleu_skips_blank_references():
    task, model, batch = build_task()
    references = batch["references"]
    batch["references"] = ["", *references[1:]]
    assert (
        validate(task, model, batch).sys_len
        == sacrebleu.corpus_bleu(references[1:], [references[1:]]).ref_len
    )
    batch["references"] = [""] * len(references)
    assert validate(task, model, batch).totals == [0] * 4


def test_validation_bleu_detokenizes_both_sides_with_moses():
    task, model, batch = build_task(eval_bleu_detok="moses", eval_tokenized_bleu=True)
    expected = validate(task, model, batch).score
    batch["references"] = [line.replace(".", " .") for line in batch["references"]]
    assert validate(task, model, batch).score == expected > 50


def test_unspaced_sentences_and_constraints_get_no_space():
    task = TranslationTask.setup_task(TranslationConfig(data=str(STORED / "plain")))
    bpe, dictionary = task.build_bpe(None), task.target_dictionary
    first, second = task.data_directory.target.encode(["一。", "二。"])
    tokens = torch.tensor(first + second)
    assert bpe.decode(dictionary.string(tokens)) == "一。二。"
    assert dictionary.string(tokens, "sentencepiece") == "一。二。"
    assert data_utils.post_process(str(dictionary.string(tokens)), "sentencepiece") == "一。 二。"

    constraint = dictionary.encode_line(bpe.encode("二"), append_eos=False, add_if_not_exist=False)
    assert dictionary.string(constraint) == "<0xE4> <0xBA> <0x8C>"
