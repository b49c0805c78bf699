"""A checksum of an object's content, which is the same in every process that makes the object in the same way."""

import copyreg
import gc
import pickle
import zlib
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from slurmfun._modules.ownership import CACHED_FUNCTION


def checksum(obj: object) -> int | None:
    """The checksum of an object, or None if it cannot be pickled, as a connection cannot."""
    summer = _Summer()
    try:
        _Pickler(summer, protocol=5).dump(obj)
    except Exception:
        return None
    return summer.total


def cache_entries(cached: Any) -> list[tuple[Any, Any]]:
    """The keys and results of a function under `functools.cache`, which only the garbage collector shows."""
    if not (size := cached.cache_info().currsize):
        return []
    held = gc.get_referents(cached)
    if cached.cache_parameters()["maxsize"] is None:
        return list(next(each for each in held if type(each) is dict and each is not vars(cached)).items())
    links = held[1 : 1 + 3 * size]  # After its class come the key, the result and the class of each link.
    return list(zip(links[::3], links[1::3], strict=True))


class _Summer:
    total = 0

    def write(self, data: Any) -> None:
        self.total = zlib.crc32(pickle.PickleBuffer(data).raw(), self.total)


class _Pickler(pickle.Pickler):
    """Its pickles are never loaded, so classes and functions count by their names alone."""

    def reducer_override(self, obj: Any) -> Any:
        cls: Any = type(obj)
        if obj is tuple:
            return NotImplemented
        if issubclass(cls, type | FunctionType | BuiltinFunctionType | ModuleType):
            return tuple, (str(obj.__name__),)
        if cls is CACHED_FUNCTION:
            return tuple, (cache_entries(obj),)
        if cls.__name__ == "memmap":  # Its content is that of a file, which may be huge.
            return tuple, (str(obj.filename),)
        if cls.__name__ in ("TypedStorage", "UntypedStorage"):  # PyTorch's own pickle has their addresses in it.
            return tuple, (storage_bytes(obj),)
        reduced: Any = copyreg.dispatch_table[cls](obj) if cls in copyreg.dispatch_table else cls.__reduce_ex__(obj, 5)
        return (tuple, (reduced,)) if isinstance(reduced, str) else (tuple, (reduced[:2],), *reduced[2:5])


def storage_bytes(storage: Any) -> Any:
    """The memory of some PyTorch tensors, as a NumPy array."""
    torch, untyped = __import__("torch"), getattr(storage, "_untyped_storage", storage)
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(untyped.cpu()).numpy()
