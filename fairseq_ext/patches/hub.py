"""fairseq's hub interface, `from_pretrained(DIR)`, with the text handling of the other commands.

A subclass of the interface, such as BART's, has its own text handling and keeps it.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Any

import torch
from fairseq.hub_utils import GeneratorHubInterface
from fairseq.models import BaseFairseqModel
from fairseq.tasks import FairseqTask
from omegaconf import DictConfig
from torch import Tensor

from fairseq_ext.corpus.words import join_sentences
from fairseq_ext.patches.patching import wrap
from fairseq_ext.tasks.translation import TranslationTask
from fairseq_ext.utils.string_arguments import to_lines, to_tag_lines

_RANDOM_STRATEGIES = "sampling", "sampling_heads", "attention_noise", "diverse_mbr"


class TextHubInterface(GeneratorHubInterface):
    """The hub interface of a `TranslationTask`, with source factors and sentence splitting."""

    def encode(self, sentence: str) -> Tensor:
        if self.task.data_directory.factors:
            return torch.tensor(self.task.data_directory.encode_source([sentence])[0])
        return super().encode(sentence)

    def sample(
        self, sentences: str | Sequence[str], beam: int = 1, verbose: bool = False, **kwargs: Any
    ) -> str | list[str]:
        """Translate each line, with `factors` and `split_sentences` as in `Translator`."""
        if _has_row_arguments(kwargs):
            return super().sample(sentences, beam, verbose, **kwargs)
        lines = self.task.build_line_encoder(self.tokenizer, self.bpe).encode_lines(
            to_lines(sentences, "sentences"),
            lambda text: self.apply_bpe(self.tokenize(text)),
            to_tag_lines(kwargs.pop("factors", None)),
            kwargs.pop("split_sentences", self.task.cfg.split_sentences),
        )
        sources = [torch.tensor(ids) for parts in lines for ids in parts]
        results = self.generate(sources, beam, verbose, **kwargs) if sources else []
        texts = (self.decode(hypotheses[0]["tokens"]) for hypotheses in results)
        translations = [join_sentences(islice(texts, len(parts))) for parts in lines]
        return translations[0] if isinstance(sentences, str) else translations


def use_text_interface(
    original: Callable,
    hub: Any,
    cfg: DictConfig,
    task: FairseqTask,
    models: Sequence[BaseFairseqModel],
) -> None:
    """Make `hub` a `TextHubInterface`, with the directory's tokenizer unless there is a --bpe.

    fairseq passes such a model untokenized text, and translates only a line's first sentence.
    """
    original(hub, cfg, task, models)
    if type(hub) is GeneratorHubInterface and isinstance(task, TranslationTask):
        hub.__class__ = TextHubInterface
        hub.bpe = hub.bpe or task.build_bpe(None)


def draw_fresh_samples(
    original: Callable, hub: Any, sources: Any, beam: int = 5, *args: Any, **kwargs: Any
) -> Any:
    """Seed a random search from torch's generator, unless `kwargs` has a `seed`.

    Samples depend only on the seed and the source, whereas fairseq's callers expect new ones from
    each call and for each copy of a source, and `beam` of them.
    """
    is_single_source = (
        torch.is_tensor(sources) and sources.ndim == 1
    )  # fairseq recurses on a batch.
    if not isinstance(hub.task, TranslationTask) or is_single_source:
        return original(hub, sources, beam, *args, **kwargs)
    options = {name: getattr(hub.task.cfg, name, None) for name in _RANDOM_STRATEGIES}
    options |= {**hub.cfg.generation, **kwargs}
    if options.get("sampling"):
        kwargs.setdefault("nbest", beam)
    if "seed" in kwargs or not any(map(options.get, _RANDOM_STRATEGIES)):
        return original(hub, sources, beam, *args, **kwargs)

    def generate(batch: Sequence[Tensor]) -> Any:
        return original(hub, batch, beam, *args, seed=int(torch.randint(2**31, ())), **kwargs)

    if any(args[1:]) or _has_row_arguments(kwargs):  # `args` starts with `verbose`.
        return generate(sources)
    results: dict[int, Any] = {}
    for indices in _group_distinct(sources):
        results.update(zip(indices, generate([sources[index] for index in indices]), strict=True))
    return [results[index] for index in range(len(sources))]


def _group_distinct(sources: Sequence[Tensor]) -> list[list[int]]:
    """Return indices of `sources` in groups: the k-th has the k-th copy of each source."""
    copy_counts: Counter[tuple[int, ...]] = Counter()
    groups: dict[int, list[int]] = {}
    for index, source in enumerate(sources):
        ids = tuple(source.tolist())
        groups.setdefault(copy_counts[ids], []).append(index)
        copy_counts[ids] += 1
    return list(groups.values())


def _has_row_arguments(kwargs: Mapping[str, Any]) -> bool:
    """Return whether an argument of `generate` depends on the rows of the batch as given."""
    names = "inference_step_args", "prefix_allowed_tokens_fn", "skip_invalid_size_inputs"
    return any(kwargs.get(name) for name in names)


def install_hooks() -> None:
    wrap(GeneratorHubInterface, "__init__", use_text_interface)
    wrap(GeneratorHubInterface, "generate", draw_fresh_samples)
