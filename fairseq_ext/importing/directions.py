"""Match -s and -t with the languages of a published model."""

import re
from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches

from fairseq_ext.corpus import languages
from fairseq_ext.corpus.manifest import Manifest, Template
from fairseq_ext.errors import UserError
from fairseq_ext.export.huggingface_tokenizer import MARIAN_TOKENIZER
from fairseq_ext.importing.hub import PublishedModel
from fairseq_ext.importing.options import ImportOptions
from fairseq_ext.importing.tokenizer_adapters import ConvertedTokenizer

_LANGUAGE_NAME = re.compile(r"\w[\w-]*")  # It becomes part of file names.


class LanguageResolver:
    """Resolves the user's languages, and adds a token for each new one under --extend-vocab.

    Attributes:
        language_tokens: The model's tokens by language code, including the added ones.
        source_langs: The codes of -s, or else of the model's default.
        target_langs: The codes of -t, likewise.
    """

    def __init__(
        self, published: PublishedModel, tokenizer: ConvertedTokenizer, options: ImportOptions
    ) -> None:
        self._published = published
        self._tokenizer = tokenizer
        self._options = options
        self.language_tokens = dict(tokenizer.language_tokens)
        is_marian = tokenizer.config["tokenizer_class"] == MARIAN_TOKENIZER
        self._has_source_tokens = bool(self.language_tokens) and not is_marian
        for lang in [*options.source_langs, *options.target_langs]:
            if not _LANGUAGE_NAME.fullmatch(lang):
                raise UserError(f"{lang!r} is not a language code; pass one such as es or spa_Latn")

        if self._has_source_tokens:
            self.source_langs = list(map(self._resolve_or_add, options.source_langs))
            self.source_langs = self.source_langs or [self._find_default_source()]
        else:
            self.source_langs = [self._name_only_language(options.source_langs, "source", "src")]
        if self.language_tokens:
            self.target_langs = list(map(self._resolve_or_add, options.target_langs))
            self.target_langs = self.target_langs or [self._find_default_target()]
        else:
            self.target_langs = [self._name_only_language(options.target_langs, "target", "tgt")]
        self.pairs = [(s, t) for s in self.source_langs for t in self.target_langs if s != t]
        if not self.pairs:
            raise UserError(
                f"the source and target language are both {self.source_langs[0]}; "
                "pass different codes to -s and -t"
            )
        if tokenizer.adapter.starts_with_language and len(self.pairs) > 1:
            raise UserError(f"{published.name} imports one direction at a time; pass one -s and -t")

    def build_manifest(self) -> Manifest:
        """Return a manifest with the languages, directions and template.

        Without -s or -t, a multilingual model keeps all of its directions.
        """
        source_lang, target_lang = self.pairs[0]
        adapter = self._tokenizer.adapter
        tokens = dict(self.language_tokens)
        template = replace(adapter.template)
        pairs = list(map(list, self.pairs))
        if adapter.starts_with_language:
            tokens = {source_lang: tokens[source_lang]}  # The target's is a model option.
        elif not tokens and adapter.token_pattern:
            template = Template()
        elif tokens and not self._options.target_langs:
            other_pairs = [[source_lang, lang] for lang in tokens if lang not in pairs[0]]
            pairs = [] if self._has_source_tokens else pairs + other_pairs
        elif self._has_source_tokens and not self._options.source_langs:
            pairs = []
        units = dict.fromkeys([source_lang, target_lang, *tokens], "subword")
        return Manifest(
            source_lang, target_lang, units, pairs=pairs, language_tokens=tokens, template=template
        )

    def require_named_languages(self) -> None:
        """Raise `UserError` if -s or -t is missing, and the model has a choice for that side."""
        lacks_source = self._has_source_tokens and not self._options.source_langs
        lacks_target = bool(self.language_tokens) and not self._options.target_langs
        if lacks_source or lacks_target:
            raise UserError(
                f"{self._published.name} has several languages; pass -s and -t to name those of "
                "the corpora of --trim-vocab and --extend-vocab"
            )

    def resolve(self, lang: str) -> str | None:
        """Return the original model's code for `lang`, such as spa_Latn for es, or None."""
        matches = languages.find_matches(lang, self._tokenizer.language_tokens)
        if len(matches) > 1:
            raise UserError(
                f"{self._published.name} has {' and '.join(matches)} for {lang}; name one of them"
            )
        return matches[0] if matches else None

    def _resolve_or_add(self, lang: str) -> str:
        if code := self.resolve(lang):
            return code
        if not self._options.extend_vocab:
            similar = get_close_matches(lang, self.language_tokens, cutoff=0.4)
            hint = f" (the most similar codes are {', '.join(similar)})" if similar else ""
            raise UserError(
                f"{self._published.name} has no language {lang}{hint}; to add it, pass "
                "--extend-vocab CORPUS"
            )
        code = re.split("[-_]", lang)[0].lower()
        script = languages.get_default_script(lang) or "Latn"
        token = self._tokenizer.adapter.token_format.format(code=code, script=script)
        if token in self.language_tokens.values() and self.language_tokens.get(lang) != token:
            raise UserError(f"the new language {lang} would share the token {token}; rename it")
        self.language_tokens[lang] = token
        return lang

    def _find_default_source(self) -> str:
        code = self._published.tokenizer.src_lang
        return code if code in self.language_tokens else next(iter(self.language_tokens))

    def _find_default_target(self) -> str:
        original = self._published.tokenizer
        candidates = [getattr(original, key, None) for key in ("tgt_lang", "target_lang")]
        if self._tokenizer.adapter.starts_with_language:
            start_id = self._published.config.decoder_start_token_id
            if start_id is not None:
                candidates.insert(0, self._tokenizer.target_rows[start_id])
        else:
            candidates += self.language_tokens
        for code in candidates:
            if code in self.language_tokens and code not in self.source_langs:
                return code
        raise UserError(f"{self._published.name} does not record its languages; pass -s and -t")

    def _name_only_language(self, requested: Sequence[str], side: str, fallback: str) -> str:
        """Return the name of a `side` that has no language tokens: the user's, or the model's."""
        name = self._published.name
        if len(requested) > 1:
            raise UserError(f"{name} has no {side} language tokens; pass one --{side}-lang")
        recorded = getattr(self._published.tokenizer, f"{side}_lang", None) or ""
        if not requested:
            return recorded if _LANGUAGE_NAME.fullmatch(recorded) else fallback
        # A code without a two-letter equivalent may stand for a group, as roa and mul do.
        is_language = len(recorded) <= 3 and len(languages.parse_code(recorded).base) == 2
        is_other = is_language and not languages.score_code(requested[0], recorded)
        if is_other and not self._options.extend_vocab:
            raise UserError(
                f"the {side} language of {name} is {recorded}, not {requested[0]}; to adapt it, "
                "pass --extend-vocab CORPUS"
            )
        return requested[0]
