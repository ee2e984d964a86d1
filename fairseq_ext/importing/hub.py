"""Load a published model with `transformers`, without running any code that comes with it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
lazy import httpx2
lazy from huggingface_hub import errors as hub_errors

from fairseq_ext.errors import UserError
from fairseq_ext.export.transformers_library import import_transformers
from fairseq_ext.legacy_checkpoints import read_legacy_state_dict
from fairseq_ext.models.pretrained.families import FAMILIES, Family

_MAX_CAUSE_LENGTH = 200


class PublishedModel:
    """The config and tokenizer of the Hugging Face model or local directory `name`.

    The weights are loaded on request, so that wrong options fail before a long download.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._transformers = import_transformers("reading a Hugging Face model")
        self._location = os.path.expanduser(name)  # noqa: PTH111
        if Path(self._location).is_dir() and not Path(self._location, "config.json").is_file():
            raise UserError(
                f"{name} has no config.json; name a directory that `save_pretrained` wrote, or a "
                "fairseq checkpoint file"
            )
        with self._report_errors("config"):
            stored_config, _ = self._transformers.PreTrainedConfig.get_config_dict(self._location)
        self._stored_config = stored_config
        self.family = self._get_family(stored_config)
        self._model_class = getattr(self._transformers, self.family.class_name)
        with self._report_errors("config"):
            self.config = self._model_class.config_class.from_pretrained(self._location)
        with self._report_errors("tokenizer"):
            self.tokenizer = self._transformers.AutoTokenizer.from_pretrained(
                self._location, config=self.config, trust_remote_code=False
            )

    def load_generation_config(self) -> dict[str, Any]:
        """Return generation_config.json, or else config.json, which older models keep it in."""
        with self._report_errors("generation config"):
            try:
                return self._transformers.GenerationConfig.from_pretrained(self._location).to_dict()
            except OSError:
                return self._stored_config

    def load_weights(self) -> dict[str, torch.Tensor]:
        """Return the state dict in float32."""
        with self._report_errors("weights"):
            model, report = self._load_model()
        if missing_keys := sorted(set(report["missing_keys"]) - {"final_logits_bias"}):
            raise UserError(
                f"{self.name} lacks {len(missing_keys)} weights of a {self.family.name} model, "
                f"such as {missing_keys[0]}; name a complete encoder-decoder model"
            )
        return model.state_dict()

    def _load_model(self) -> tuple[torch.nn.Module, dict[str, Any]]:
        """Return the model and the loading report of `from_pretrained`."""
        # Otherwise a thread asks the Hub to convert pytorch_model.bin, and downloads that copy too.
        os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
        load = partial(
            self._model_class.from_pretrained, dtype=torch.float32, output_loading_info=True
        )
        try:
            return load(self._location, weights_only=True)
        except Exception:
            # torch's safe loader rejects its format from before 1.6, which models from 2020 have.
            path = self._find_local_file(self._transformers.utils.WEIGHTS_NAME)
            state_dict = path and read_legacy_state_dict(path)
            if not state_dict:
                raise
        return load(None, config=self.config, state_dict=state_dict)

    def _find_local_file(self, filename: str) -> str | None:
        """Return the path of the model's `filename`, if it is local or cached."""
        try:
            return self._transformers.utils.cached_file(
                self._location, filename, local_files_only=True
            )
        except OSError:
            return None

    def _get_family(self, stored_config: dict[str, Any]) -> Family:
        model_type = stored_config.get("model_type")
        if model_type not in FAMILIES:
            supported = ", ".join(family.name for family in FAMILIES.values())
            raise UserError(
                f"{self.name} has the architecture {model_type}, and only these can be imported: "
                f"{supported}"
            )
        if "AutoModelForSeq2SeqLM" in stored_config.get("auto_map", {}):
            raise UserError(
                f"{self.name} defines its own model code (auto_map in config.json), which is never "
                "run; name a model of a standard architecture"
            )
        return FAMILIES[model_type]

    @contextmanager
    def _report_errors(self, part: str) -> Iterator[None]:
        """Convert a failure to load `part` of the model into a `UserError`, and hide warnings."""
        logging = self._transformers.logging
        verbosity = logging.get_verbosity()
        logging.set_verbosity_error()
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:  # Arbitrary files fail in arbitrary ways.
            raise UserError(self._describe_error(error, part)) from error
        finally:
            logging.set_verbosity(verbosity)

    def _describe_error(self, error: BaseException, part: str) -> str:
        causes = [error]
        while (cause := causes[-1].__cause__) is not None:
            causes.append(cause)

        def has_cause(*error_types: type[BaseException]) -> bool:
            return any(isinstance(cause, error_types) for cause in causes)

        detail = " ".join(str(causes[-1]).split())[:_MAX_CAUSE_LENGTH]
        if Path(self._location).is_dir():
            return f"cannot load the {part} of {self.name} ({detail}); restore its files"
        if has_cause(hub_errors.GatedRepoError):
            return f"{self.name} is gated; accept its terms on Hugging Face and run `hf auth login`"
        if has_cause(hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
            return (
                f"{self.name} is neither a local path nor a model on Hugging Face; check the name"
            )
        if has_cause(hub_errors.HfHubHTTPError):
            return f"Hugging Face did not serve the {part} of {self.name} ({detail})"
        if has_cause(hub_errors.LocalEntryNotFoundError, httpx2.TransportError):
            return (
                f"{self.name} is neither local nor cached, and Hugging Face is unreachable; "
                "connect to the network, or name a downloaded directory"
            )
        return f"cannot load the {part} of {self.name} ({detail})"
