"""Processing of the decoding flags, before and after fairseq parses them."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence

from fairseq_ext.errors import UserError
from fairseq_ext.flags import format_flag
from fairseq_ext.search.options import read_config

_BARE_REPLACE_UNK = "@@ "  # fairseq stores this for the flag alone, and then opens it as a file.


def expand_generation_config(argv: Sequence[str]) -> list[str]:
    """Return `argv` preceded by the flags of its --generation-config, which it thus overrides."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--generation-config", nargs="?")
    name = parser.parse_known_args(argv)[0].generation_config
    flags = [
        format_flag(key) if value is True else f"{format_flag(key)}={value}"
        for key, value in (read_config(name) if name else {}).items()
        if value is not False
    ]
    return [*flags, *argv]


def resolve_decoding_arguments(args: Namespace) -> None:
    """Validate the parsed `args` of any fairseq command, and adapt its decoding flags in place."""
    is_interactive = hasattr(args, "buffer_size")
    if getattr(args, "sampling", False) and hasattr(args, "generation_config"):
        args.beam = args.nbest  # fairseq asserts this; the number of samples is --nbest.
    if is_interactive and getattr(args, "print_alignment", None) == "soft":
        raise UserError("--print-alignment soft works only in fairseq-generate; use hard")
    if getattr(args, "replace_unk", None) is None:
        return
    if is_interactive:
        raise UserError("--replace-unk works only in fairseq-generate; remove it")
    if not hasattr(args, "unk_lexicon"):
        raise UserError("--replace-unk does not work with this --task; remove it")
    # fairseq's implementation needs a raw dataset and fails at the first <unk>. Use the task's.
    args.unk_lexicon = "" if args.replace_unk == _BARE_REPLACE_UNK else args.replace_unk
    args.replace_unk = None
    args.print_alignment = args.print_alignment or "hard"  # This records the attention.
