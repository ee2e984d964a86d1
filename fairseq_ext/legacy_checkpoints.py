"""Convert fairseq's checkpoints from before 2021 without running code from them.

Those of fairseq 0.5 to 0.9 pickle meter objects, in torch's format from before 1.6. Those from
October 2020 to March 2021 pickle an OmegaConf config. Here every class and function that a pickle
names is replaced by an inert `_Record`, and the weights and config are rebuilt from those.
"""

import functools
import pickle
import zipfile
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from fairseq_ext.checkpoints import LEGACY_FORMAT_HEADER, State, upgrade_checkpoint
from fairseq_ext.errors import UserError

_DTYPES = {
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ShortStorage": torch.int16,
    "torch.CharStorage": torch.int8,
    "torch.ByteStorage": torch.uint8,
    "torch.BoolStorage": torch.bool,
}
_SIZE_BYTES = 8  # of the element count that precedes a storage in the format from before 1.6

StorageReader = Callable[[str], bytes]


class _Record:
    """The arguments and state that a pickle passes to the class or function `qualified_name`."""

    qualified_name: str
    args: tuple
    state: Any = None

    def __new__(cls, *args: Any, **kwargs: Any) -> _Record:
        record = super().__new__(cls)
        record.args = args
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def _discard(self, *items: Any) -> None:
        """Accept the items of a container, such as fairseq's `MetersDict`."""

    __setitem__ = append = extend = _discard


class _Storage(NamedTuple):
    key: str
    dtype: torch.dtype


class _InertUnpickler(pickle.Unpickler):
    """An unpickler that imports nothing. Its allow-list is `OrderedDict` alone."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.dtypes: dict[str, torch.dtype] = {}  # by storage key

    def find_class(self, module: str, name: str) -> type:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        qualified_name = f"{module}.{name}".replace("torch.cuda.", "torch.")
        return type("Record", (_Record,), {"qualified_name": qualified_name})

    def persistent_load(self, identifier: Any) -> _Storage:
        _, storage_type, key, _, _, *view = identifier
        if any(view):
            raise ValueError("a view of a storage, which torch before 0.4 wrote")
        self.dtypes[key] = _DTYPES[storage_type.qualified_name]
        return _Storage(key, self.dtypes[key])


def convert_checkpoint(path: str | Path) -> State:
    """Return the weights and config of a fairseq checkpoint of any age, as `read_checkpoint` does.

    Floating-point weights become float32. The optimizer's state and the meters are dropped.
    """
    if not Path(path).is_file():
        raise UserError(f"{path}: no such checkpoint file")
    with Path(path).open("rb") as file:
        is_legacy_format = file.read(len(LEGACY_FORMAT_HEADER)) == LEGACY_FORMAT_HEADER
        try:
            content, read_storage = _open_legacy(file) if is_legacy_format else _open_zip(file)
            state = _rebuild_state(content, read_storage)
        except Exception as error:  # Arbitrary bytes fail in arbitrary ways.
            raise UserError(
                f"{path} is truncated, damaged or not a fairseq checkpoint: copy it again (unpack "
                "it if it is an archive), or use another"
            ) from error
    return upgrade_checkpoint(state, path) | {"args": None}  # `cfg` has replaced it.


def read_legacy_state_dict(path: str | Path) -> dict[str, Tensor] | None:
    """Return the tensors of a state dict in torch's format from before 1.6, in float32.

    Return None if `path` has another format.
    """
    with Path(path).open("rb") as file:
        if file.read(len(LEGACY_FORMAT_HEADER)) != LEGACY_FORMAT_HEADER:
            return None
        return _rebuild_tensors(*_open_legacy(file))


def _open_legacy(file: IO[bytes]) -> tuple[Any, StorageReader]:
    """Read the pickles that follow the header, and locate the storages that follow them."""
    for _ in "protocol version", "system information":
        _InertUnpickler(file).load()
    unpickler = _InertUnpickler(file)
    content = unpickler.load()
    extents = {}
    for key in _InertUnpickler(file).load():
        size = int.from_bytes(file.read(_SIZE_BYTES), "little") * unpickler.dtypes[key].itemsize
        extents[key] = file.tell(), size
        file.seek(size, 1)
    if file.tell() > file.seek(0, 2):
        raise EOFError("the storages end after the file does")

    def read_storage(key: str) -> bytes:
        offset, size = extents[key]
        file.seek(offset)
        return file.read(size)

    return content, read_storage


def _open_zip(file: IO[bytes]) -> tuple[Any, StorageReader]:
    archive = zipfile.ZipFile(file)
    root = archive.namelist()[0].partition("/")[0]
    with archive.open(f"{root}/data.pkl") as member:
        content = _InertUnpickler(member).load()
    return content, lambda key: archive.read(f"{root}/data/{key}")


def _rebuild_tensors(records: dict[str, _Record], read_storage: StorageReader) -> dict[str, Tensor]:
    @functools.cache  # Tied weights share a storage.
    def load_storage(storage: _Storage) -> Tensor:
        buffer = bytearray(read_storage(storage.key))
        values = torch.frombuffer(buffer, dtype=storage.dtype) if buffer else torch.empty(0)
        return values.float() if values.is_floating_point() else values

    def rebuild_tensor(record: _Record) -> Tensor:
        if record.qualified_name == "torch._utils._rebuild_parameter":
            record = record.args[0]
        storage, offset, shape, strides, *_ = record.args
        return load_storage(storage).as_strided(shape, strides, offset)  # checks the bounds

    return {key: rebuild_tensor(record) for key, record in records.items()}


def _rebuild_state(content: dict[str, Any], read_storage: StorageReader) -> State:
    last_optimizer = (content.get("optimizer_history") or [{}])[-1]
    history = {"criterion_name": "", "optimizer_name": "", "num_updates": 0}
    history |= {key: _to_plain_data(last_optimizer[key]) for key in history & last_optimizer.keys()}
    return {
        "args": _to_plain_data(content.get("args")),
        "cfg": _to_plain_data(content.get("cfg")),
        "model": _rebuild_tensors(content["model"], read_storage),
        "criterion": None,
        "optimizer_history": [history | {"lr_scheduler_state": {}}],
        "extra_state": {"train_iterator": {"epoch": 1, "iterations_in_epoch": 0}},
    }


def _to_plain_data(value: Any) -> Any:
    """Return a config's `value` as plain data and `Namespace`, with None for any other object."""
    if isinstance(value, dict):
        return {str(key): _to_plain_data(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_to_plain_data, value))
    if isinstance(value, str | int | float):
        return value
    if not isinstance(value, _Record):
        return None
    if value.qualified_name == "argparse.Namespace":
        return Namespace(**_to_plain_data(value.state or {}))
    if value.qualified_name.startswith("omegaconf."):  # a container, or a node with one value
        return _to_plain_data(value.state.get("_content", value.state.get("_val")))
    if value.qualified_name.endswith(".Choices"):  # a member of one of fairseq's `ChoiceEnum`s
        return _to_plain_data(value.args[0])
    return None
