"""The machine's speed, and the time that it needs for an update of a Transformer."""

import json
import math
import timeit
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from fairseq_ext.errors import UserError
from fairseq_ext.ops.matmul import matmul, supports_bfloat16
from fairseq_ext.utils.atomic_io import write_json

HARDWARE_FILE = "hardware.json"

_BENCHMARK_SHAPE = 512, 256, 256  # rows, inputs, outputs
_BENCHMARK_CALLS = 200
# Training on n threads is n ** this times as fast as on one.
_THREAD_SCALING_EXPONENT = 0.6
# The time outside matmuls, in float32 operations of the benchmark: for each activation of a
# sublayer, for each element of a key that a query reads, and for each logit.
_ACTIVATION_COST = 1800
_ATTENTION_COST = 75
_LOGIT_COST = 200
# Python's time for each sublayer of an update, in the same unit. Threads do not shorten it.
_SUBLAYER_COST = 4e8
# Muon's operations for each parameter of the layers, divided by the width.
_MUON_COST = 28
# A GPU waits for Python at these sizes, so an update takes about the same time for all.
_GPU_UPDATE_SECONDS = 0.07


@dataclass(frozen=True)
class Shape:
    """The size of a Transformer."""

    width: int
    ffn_width: int
    encoder_layers: int
    decoder_layers: int

    @property
    def encoder_parameter_count(self) -> int:
        return self.encoder_layers * self.width * (4 * self.width + 2 * self.ffn_width)

    @property
    def decoder_parameter_count(self) -> int:
        return self.decoder_layers * self.width * (8 * self.width + 2 * self.ffn_width)

    @property
    def parameter_count(self) -> int:
        """The size of the layers' matrices, without the embeddings."""
        return self.encoder_parameter_count + self.decoder_parameter_count


@dataclass(frozen=True)
class Hardware:
    """A device, and one thread's matmul operations per second. They are 0 without support."""

    device: str
    thread_count: int
    float32_rate: float
    bfloat16_rate: float

    @classmethod
    def measure(cls) -> Hardware:
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        bfloat16_rate = _measure_matmul_rate(torch.bfloat16) if supports_bfloat16(device) else 0
        float32_rate = _measure_matmul_rate(torch.float32)
        return cls(device.type, torch.get_num_threads(), float32_rate, bfloat16_rate)

    @classmethod
    def load_or_measure(cls, run_directory: Path, should_record: bool) -> Hardware:
        """Return the record in `run_directory`, or else measure and, if `should_record`, write it.

        Measurements vary, whereas a resumed run and the jobs of a sweep need the same choices.
        """
        path = run_directory / HARDWARE_FILE
        sweep_path = run_directory.parent / HARDWARE_FILE
        if "=" in run_directory.name and not path.exists() and sweep_path.exists():
            path = sweep_path  # One job of a sweep is resumed alone.
        if not path.exists():
            hardware = cls.measure()
            if not should_record:
                return hardware
            run_directory.mkdir(parents=True, exist_ok=True)
            if not path.exists():  # Another job may have measured meanwhile.
                write_json(path, asdict(hardware))
        try:
            return cls(**json.loads(path.read_bytes()))
        except ValueError, TypeError:
            raise UserError(f"{path} is damaged; delete it to measure again") from None

    def estimate_update_seconds(
        self,
        shape: Shape,
        vocabulary_size: int,
        source_tokens: float,
        target_tokens: float,
        sentence_length: float,
        bf16: bool,
    ) -> float:
        """Return the time of a Muon update on the given numbers of tokens, over all its passes.

        `sentence_length` is the mean number of keys that a token attends to.
        """
        if self.device == "cuda":
            return _GPU_UPDATE_SECONDS
        width = shape.width
        encoder, decoder = shape.encoder_parameter_count, shape.decoder_parameter_count
        logit_count = target_tokens * vocabulary_size
        multiplications = source_tokens * encoder + target_tokens * decoder + logit_count * width
        sublayer_rows = 2 * shape.encoder_layers * source_tokens
        sublayer_rows += 3 * shape.decoder_layers * target_tokens
        other_cost = _ACTIVATION_COST * sublayer_rows * width + _LOGIT_COST * logit_count
        # Causal attention reads half of the target.
        query_rows = (
            shape.encoder_layers * source_tokens + 1.5 * shape.decoder_layers * target_tokens
        )
        other_cost += _ATTENTION_COST * query_rows * sentence_length * width
        fastest_rate = self.bfloat16_rate or self.float32_rate
        # A weight takes part in three matmuls, each with a multiplication and an addition.
        seconds = 6 * multiplications / (fastest_rate if bf16 else self.float32_rate)
        seconds += _MUON_COST * width * (encoder + decoder) / fastest_rate
        seconds += other_cost / self.float32_rate
        sublayer_count = 2 * shape.encoder_layers + 3 * shape.decoder_layers
        serial_seconds = _SUBLAYER_COST * sublayer_count / self.float32_rate
        return serial_seconds + seconds / self.thread_count**_THREAD_SCALING_EXPONENT


def _measure_matmul_rate(dtype: torch.dtype) -> float:
    """Return one thread's operations per second in the fastest call, which no load has slowed."""
    row_count, input_count, output_count = _BENCHMARK_SHAPE
    x = torch.ones(row_count, input_count, dtype=dtype)
    weight = torch.ones(output_count, input_count, dtype=dtype)
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        seconds = min(timeit.repeat(lambda: matmul(x, weight), number=1, repeat=_BENCHMARK_CALLS))
    finally:
        torch.set_num_threads(thread_count)
    return round(2 * math.prod(_BENCHMARK_SHAPE) / seconds)
