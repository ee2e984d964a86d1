"""The decoding options, defined once for fairseq's commands, `fairseq-ext` and `Translator`."""

import argparse
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import yaml

from fairseq_ext.errors import UserError, format_suggestion
from fairseq_ext.flags import format_flag, option

CONFIGS = Path(__file__).parent.parent / "configs" / "generation"
_MAX_HYPOTHESES = 10_000  # for one sentence
_MAX_MBR_CANDIDATES = 2_000  # in the pool of --diverse-mbr, where all pairs are compared
_DEFAULT_MAX_LEN_B = 200  # fairseq's
_MAX_LENGTH_RATIO = 6  # enough for word-level sources and character-level targets
UNSET = -1

# The flags of the built-in strategies, which are also their registered names.
_STRATEGY_SWITCHES = "sampling", "sampling_heads", "diverse_mbr"
_STRATEGY_FLAGS = *_STRATEGY_SWITCHES, "attention_noise", "diverse_beam_groups", "diversity_rate"
# Options that have an effect only with another one.
_REQUIRED_OPTIONS = {
    "sampling_heads_k": "sampling_heads",
    "sampling_topk": "sampling",
    "sampling_topp": "sampling",
    "diverse_mbr_lambda": "diverse_mbr",
    "diverse_mbr_samples": "diverse_mbr",
    "search_strategy_args": "search_strategy",
}
_NON_NEGATIVE_OPTIONS = (
    "min_len",
    "min_len_a",
    "beam_margin",
    "attention_noise",
    "no_repeat_ngram_size",
)
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "a string"}
_METAVARS = {"search_strategy": "NAME", "search_strategy_args": "JSON"}


@dataclass
class ExtensionOptions:
    """The options that fairseq lacks. Its commands get them as flags of the task."""

    sampling_heads: bool = option(False, "diverse translations by sampling attention heads")
    sampling_heads_k: int = option(
        UNSET, "sample a head when at most K heads agree (default: half of the heads)"
    )
    attention_noise: float = option(
        0.0,
        "diverse translations by adding noise of this standard deviation to the attention scores",
    )
    diverse_mbr: bool = option(
        False, "choose good and different translations from a pool of candidates"
    )
    diverse_mbr_lambda: float = option(
        0.24, "weight of diversity against quality in --diverse-mbr; 0 asks for quality alone"
    )
    diverse_mbr_samples: int = option(32, "number of samples in the pool of --diverse-mbr")
    distinct: bool = option(False, "make the --nbest translations differ from one another")
    min_len_a: float = option(0.0, "shortest output, as a multiple of the source's tokens")
    int8: bool = option(False, "faster: multiply in 8-bit integers, on a CPU")
    shortlist: bool = option(
        False, "faster: score only each sentence's likely tokens, if the directory has a shortlist"
    )
    beam_margin: float = option(
        0.0, "faster: drop hypotheses whose log-probability trails the best by more than this"
    )
    search_strategy: str | None = option(None, "name of a strategy that a plugin has registered")
    search_strategy_args: str | None = option(None, "JSON keyword arguments of --search-strategy")


@dataclass
class SearchOptions(ExtensionOptions):
    """All decoding options. fairseq's keep their names and meanings."""

    beam: int = option(5, "beam size")
    nbest: int = option(1, "number of translations for each sentence")
    sampling: bool = option(False, "sample each token instead of searching")
    sampling_topk: int = option(UNSET, "sample from the K likeliest tokens only")
    sampling_topp: float = option(UNSET, "sample from the likeliest tokens of total probability P")
    temperature: float = option(1.0, "divide the logits by this; lower is less random")
    diverse_beam_groups: int = option(UNSET, "diverse beam search with this many groups")
    diverse_beam_strength: float = option(0.5, "penalty for repeating an earlier group's token")
    diversity_rate: float = option(UNSET, "penalty for each rank among sibling hypotheses")
    lenpen: float = option(1.0, "length penalty: below 1 favours shorter output, above 1 longer")
    unnormalized: bool = option(False, "compare hypotheses without dividing by their length")
    unkpen: float = option(0.0, "penalty for the unknown token")
    min_len: int = option(1, "shortest output, in tokens")
    max_len_a: float = option(UNSET, "longest output: a times the source's tokens, plus b")
    max_len_b: int = option(UNSET, "see --max-len-a (default: 200, or 6 times the source)")
    match_source_len: bool = option(False, "make the output as long as the source")
    no_repeat_ngram_size: int = option(0, "never repeat an n-gram of this size")
    seed: int = option(1, "the same seed gives a sentence the same samples")
    bf16: bool = option(False, "faster: multiply in bfloat16, where --int8 does not apply")

    def __post_init__(self) -> None:
        self._check_strategy()
        for name in ("beam", "nbest", "temperature", "diverse_mbr_samples"):
            if not getattr(self, name) > 0:
                raise UserError(f"{format_flag(name)} must be above 0, not {getattr(self, name)}")
        for name in _NON_NEGATIVE_OPTIONS:
            if not getattr(self, name) >= 0:
                raise UserError(f"{format_flag(name)} must be 0 or more, not {getattr(self, name)}")
        for name, required in _REQUIRED_OPTIONS.items():
            if getattr(self, name) != getattr(SearchOptions, name) and not getattr(self, required):
                raise UserError(
                    f"{format_flag(name)} has no effect without {format_flag(required)}; add it"
                )
        if self.sampling_topp != UNSET and not 0 < self.sampling_topp <= 1:
            raise UserError(f"--sampling-topp must be in (0, 1], not {self.sampling_topp}")
        if self.sampling_topk != UNSET and self.sampling_topk < 1:
            raise UserError(f"--sampling-topk must be 1 or more, not {self.sampling_topk}")
        if self.diverse_beam_groups > 0 and self.beam_size % self.diverse_beam_groups:
            raise UserError(
                f"--diverse-beam-groups {self.diverse_beam_groups} must divide the beam size, "
                f"{self.beam_size}"
            )
        if 0 <= self.max_len_b < self.min_len and self.max_len_a <= 0:
            raise UserError(f"--min-len {self.min_len} exceeds --max-len-b {self.max_len_b}")
        self._check_diverse_mbr()
        if self.hypothesis_count > _MAX_HYPOTHESES:
            raise UserError(
                f"these options keep {self.hypothesis_count:,} hypotheses for each sentence, and "
                f"the limit is {_MAX_HYPOTHESES:,}; lower --beam or --nbest"
            )

    def _check_diverse_mbr(self) -> None:
        if not 0 <= self.diverse_mbr_lambda <= 1000:
            raise UserError(
                f"--diverse-mbr-lambda must be from 0 to 1000, not {self.diverse_mbr_lambda}"
            )
        pool_size = self.diverse_mbr_samples + 2 * self.beam_size
        if self.diverse_mbr and pool_size > _MAX_MBR_CANDIDATES:
            raise UserError(
                f"--diverse-mbr would compare {pool_size:,} candidates, and the limit is "
                f"{_MAX_MBR_CANDIDATES:,}; lower --diverse-mbr-samples, --beam or --nbest"
            )

    def _check_strategy(self) -> None:
        name = self.search_strategy
        flags = [format_flag(key) for key in _STRATEGY_FLAGS if getattr(self, key) > 0]
        if name:
            flags.append(f"--search-strategy {name}")
        if len(flags) > 1:
            raise UserError(f"{' and '.join(flags)} exclude each other; choose one")
        if name in _STRATEGY_SWITCHES and not self.search_strategy_args:
            self.search_strategy = None
            setattr(self, name, True)
        elif name in _STRATEGY_FLAGS:
            raise UserError(
                f"{flags[0]} takes its settings from flags; pass {format_flag(name)} instead"
            )
        self.parse_strategy_args()

    def parse_strategy_args(self) -> dict[str, Any]:
        """Return --search-strategy-args as keyword arguments."""
        with suppress(TypeError, ValueError):
            if isinstance(kwargs := json.loads(self.search_strategy_args or "{}"), dict):
                return kwargs
        raise UserError(
            """--search-strategy-args must be a JSON object such as '{"weight": 0.5}', """
            f"not {self.search_strategy_args!r}"
        )

    @property
    def strategy(self) -> str:
        """The registered name of the selected strategy."""
        names = (name for name in _STRATEGY_FLAGS if getattr(self, name) > 0)
        return next(names, self.search_strategy or "beam")

    @property
    def edits_attention(self) -> bool:
        """Whether a built-in strategy runs `nbest` searches with edited attention."""
        return self.sampling_heads or self.attention_noise > 0

    @property
    def beam_size(self) -> int:
        """The size of a beam that has to hold all of the `nbest` translations."""
        return max(self.beam, self.nbest)

    @property
    def hypothesis_count(self) -> int:
        """The number of hypotheses that a built-in strategy keeps for one sentence."""
        if self.edits_attention:
            return self.beam * self.nbest
        if self.diverse_mbr:
            return max(self.diverse_mbr_samples, 2 * self.beam_size)
        return self.nbest if self.sampling else self.beam_size

    @property
    def length_exponent(self) -> float:
        """The power of the length by which a hypothesis's log-probability is divided."""
        return 0.0 if self.unnormalized else self.lenpen

    def compute_length_limits(self, source_length: int, max_positions: int) -> tuple[int, int]:
        """Return the minimum and maximum number of output tokens before EOS.

        Args:
            source_length: The number of source tokens, with EOS.
            max_positions: The longest target that the model supports, with EOS.
        """
        min_length = max(self.min_len, self.min_len_a * (source_length - 1))
        if self.match_source_len or source_length <= 1:
            min_length = max_length = max(source_length - 1.0, 0)
        elif self.max_len_a == self.max_len_b == UNSET:
            max_length = max(_MAX_LENGTH_RATIO * source_length, _DEFAULT_MAX_LEN_B, min_length)
        else:
            max_len_b = _DEFAULT_MAX_LEN_B if self.max_len_b == UNSET else self.max_len_b
            max_length = max(self.max_len_a, 0) * source_length + max_len_b
        max_length = min(max_length, max_positions - 1)
        return int(min(min_length, max_length)), int(max_length)

    def as_beam_search(self, **overrides: Any) -> SearchOptions:
        """Return the same limits and penalties for plain beam search, then apply `overrides`."""
        names = *_STRATEGY_FLAGS, *_REQUIRED_OPTIONS, "search_strategy", "temperature", "distinct"
        defaults = {name: getattr(SearchOptions, name) for name in names}
        return replace(self, **defaults | overrides)

    @classmethod
    def from_mapping(
        cls, values: Mapping[str, Any], generation_config: str | None = None
    ) -> SearchOptions:
        """Build the options from `values`, which override the config `generation_config`."""
        base = read_config(generation_config) if generation_config else {}
        return cls(**base | _validate_values(values))

    @classmethod
    def add_arguments(cls, parser: argparse.ArgumentParser) -> None:
        """Add the flags to `parser`. Only those that the user passes reach the namespace."""
        group = parser.add_argument_group("search", argument_default=argparse.SUPPRESS)
        add_config_argument(group)
        for field in sorted(
            fields(cls), key=lambda f: hasattr(ExtensionOptions, f.name)
        ):  # ours last
            kind = OPTION_TYPES[field.name]
            help_text = field.metadata["help"]
            if kind is bool:
                group.add_argument(format_flag(field.name), action="store_true", help=help_text)
                continue
            if field.default and field.default != UNSET:
                help_text += f" (default: {field.default})"
            metavar = _METAVARS.get(field.name, "N" if kind is int else "X")
            group.add_argument(format_flag(field.name), type=kind, metavar=metavar, help=help_text)

    @classmethod
    def from_arguments(cls, args: argparse.Namespace) -> SearchOptions:
        values = {name: value for name, value in vars(args).items() if name in OPTION_TYPES}
        return cls.from_mapping(values, args.generation_config)


OPTION_TYPES: dict[str, Any] = {
    field.name: str if field.default is None else field.type for field in fields(SearchOptions)
}


def add_config_argument(parser: argparse._ActionsContainer) -> None:
    help_text = f"a YAML file of decoding options, or one of: {_list_configs()}; flags override it"
    parser.add_argument("--generation-config", metavar="NAME", default=None, help=help_text)


def read_config(name: str) -> dict[str, Any]:
    """Return the options in `configs/generation/NAME.yaml`, or in the YAML file `name`."""
    paths = Path("configs", "generation", f"{name}.yaml"), CONFIGS / f"{name}.yaml", Path(name)
    path = next(filter(Path.is_file, paths), None)
    if path is None:
        raise UserError(
            f"--generation-config {name} is neither a file nor one of: {_list_configs()}"
        )
    try:
        values = yaml.safe_load(path.read_bytes()) or {}
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not YAML: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold lines such as `beam: 5`")
    values = {str(key).lstrip("-").replace("-", "_"): value for key, value in values.items()}
    return _validate_values(values, f"{path}: ")


def _list_configs() -> str:
    return ", ".join(sorted(path.stem for path in CONFIGS.glob("*.yaml")))


def _validate_values(values: Mapping[str, Any], location: str = "") -> dict[str, Any]:
    """Check the names and types of `values`, and serialize a mapping of strategy arguments."""
    values = {k: v for k, v in values.items() if v is not None or OPTION_TYPES.get(k) is not str}
    if isinstance(kwargs := values.get("search_strategy_args"), dict):
        with suppress(TypeError):  # The type check below reports it.
            values["search_strategy_args"] = json.dumps(kwargs)
    for name, value in values.items():
        if name not in OPTION_TYPES:
            advice = format_suggestion(name, OPTION_TYPES) or "; see `fairseq-ext translate --help`"
            raise UserError(f"{location}{name} is not a decoding option{advice}")
        kind = OPTION_TYPES[name]
        if not isinstance(value, int | float if kind is float else kind):
            raise UserError(f"{location}{name} must be {_TYPE_NAMES[kind]}, not {value!r}")
    return values
