"""A scheduler's torch modules and tensors as plain data, and back.

Each is an entry in a list, and is replaced by {"$torch": its index}, so what was shared stays shared. Reading
runs no constructor, and imports nothing but torch and Stable-Baselines3: a class is looked up among the
modules already defined.
"""

import sys
import weakref
from collections import OrderedDict
from typing import Any

import numpy as np
from gymnasium import spaces

from sensegym.bundled import FILE_MODULE
from sensegym.errors import SenseGymError, import_extra
from sensegym.models.layout import decode_space, encode_space

# The only functions that can be saved, from `torch.nn.functional` or `torch`.
ACTIVATIONS = ("relu", "leaky_relu", "elu", "selu", "gelu", "silu", "mish", "softplus", "tanh", "sigmoid")
PLAIN = (bool, int, float, str, np.ndarray, type(None))  # A subclass would come back as its base.
DICTS = (dict, OrderedDict)


def _constants(torch: Any) -> dict[str, Any]:
    """The dtypes and activations, by name."""
    found = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    for space in (torch.nn.functional, torch):
        found |= {f"{space.__name__}.{name}": getattr(space, name, None) for name in ACTIVATIONS}
    return found


def _refusal(where: str, reason: str) -> SenseGymError:
    return SenseGymError(f"cannot save {where!r}: {reason}")


class _Packer:
    def __init__(self, owner: type) -> None:
        self.owner = owner
        self.entries: list[dict[str, Any]] = []
        self._seen: dict[Any, tuple[int, Any]] = {}  # With each value, so that its id is not used again.

    def pack(self, value: Any, where: str) -> Any:
        if type(value) in PLAIN or isinstance(value, np.generic):
            return value
        if type(value) in (list, tuple):
            return type(value)(self.pack(item, f"{where}.{index}") for index, item in enumerate(value))
        if type(value) in DICTS and all(isinstance(key, str) for key in value):
            return {key: self.pack(item, f"{where}.{key}".lstrip(".")) for key, item in value.items()}
        if type(value) in DICTS:
            return {"$items": [self.pack(pair, where) for pair in value.items()]}
        if type(value) is set:
            return {"$set": self.pack(sorted(value, key=repr), where)}
        if isinstance(value, spaces.Space):
            encoded = encode_space(value)
            decoded = decode_space(encoded)
            if type(decoded) is not type(value) or decoded != value:
                raise _refusal(where, f"the space {value} has no plain form")
            return {"$space": encoded}
        return self._entry(id(value), value, lambda: self._describe(value, where))

    def _entry(self, key: Any, value: Any, describe: Any) -> dict[str, int]:
        if key not in self._seen:
            self._seen[key] = len(self.entries), value
            self.entries.append(entry := {})  # First, since a module may hold its own parent.
            entry.update(describe())
        return {"$torch": self._seen[key][0]}

    def _describe(self, value: Any, where: str) -> dict[str, Any]:
        if "torch" in sys.modules:
            torch = sys.modules["torch"]
            if isinstance(value, torch.nn.Module):
                return self._module(value, where, torch)
            if type(value) in (torch.Tensor, torch.nn.Parameter):
                return self._tensor(value, where, torch)
            if isinstance(value, torch.device):
                return {"kind": "device", "name": str(value)}
            if isinstance(value, torch.Size):
                return {"kind": "size", "sizes": list(value)}
            if isinstance(value, weakref.ref) and isinstance(value(), torch.Tensor):  # As in an LSTM.
                return {"kind": "weak", "tensor": self.pack(value(), where)}
            for name, constant in _constants(torch).items():
                if value is constant:
                    return {"kind": "constant", "name": name}
        raise _refusal(
            where,
            f"its type is {type(value).__name__}, and only arrays, tensors, torch modules, numbers, strings, "
            "spaces, and lists and dicts of these can be saved",
        )

    def _module(self, module: Any, where: str, torch: Any) -> dict[str, Any]:
        cls, blank = type(module), vars(torch.nn.Module())
        if torch.nn.utils.parametrize.is_parametrized(module):
            raise _refusal(where, "it is parametrized; call torch's remove_parametrizations on it first")
        makers = (
            f"{base.__qualname__}.{name}.<locals>" for base in self.owner.__mro__ for name in vars(base)
        )
        if cls.__qualname__.startswith(tuple(makers)):
            raise _refusal(
                where, f"its class {cls.__name__} is defined in a method; move it to the top level"
            )
        state = {}
        for name, value in vars(module).items():
            if name not in blank or "hook" not in name:
                state[name] = self.pack(value, where if name in blank else f"{where}.{name}")
            elif isinstance(value, dict) and value:
                raise _refusal(where, "it has a hook, which is code; remove that first")
        # A script's or a file's module has another name in the next process.
        home = None if cls.__module__ == self.owner.__module__ else cls.__module__
        return {"kind": "module", "home": home, "name": cls.__qualname__, "state": state}

    def _tensor(self, given: Any, where: str, torch: Any) -> dict[str, Any]:
        if given.layout != torch.strided or given.is_quantized or given.is_meta or given.is_nested:
            raise _refusal(where, "only dense tensors with values can be saved")
        tensor = given.detach().resolve_conj().resolve_neg()
        storage = tensor.untyped_storage()

        def memory() -> dict[str, Any]:
            content = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
            return {"kind": "memory", "bytes": content.cpu().numpy(), "device": str(tensor.device)}

        return {
            "kind": "parameter" if type(given) is torch.nn.Parameter else "tensor",
            "memory": self._entry((tensor.device, storage.data_ptr(), storage.nbytes()), tensor, memory),
            "dtype": str(tensor.dtype),
            "view": [list(tensor.shape), list(tensor.stride()), tensor.storage_offset()],
            "requires_grad": given.requires_grad,
        }


def pack(scheduler: Any) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """A scheduler's attributes as plain data, and the entries that they refer to."""
    packer = _Packer(type(scheduler))
    return packer.pack(vars(scheduler), ""), packer.entries


def _subclasses(cls: Any) -> list[type]:
    return [each for child in cls.__subclasses__() for each in (child, *_subclasses(child))]


class _Unpacker:
    def __init__(self, entries: list[dict[str, Any]], owner: type) -> None:
        self.entries, self.owner = entries, owner
        self._built: dict[int, Any] = {}
        if any(str(entry.get("home")).startswith("stable_baselines3.") for entry in entries):
            import_extra("stable_baselines3", "learn")
        if entries:
            self.torch = import_extra("torch", "learn")
            self._constants, self._classes = _constants(self.torch), _subclasses(self.torch.nn.Module)

    def unpack(self, value: Any) -> Any:
        match value:
            case {"$torch": index}:
                if index not in self._built:
                    self._built[index] = self._build(index, self.entries[index])
                return self._built[index]
            case {"$items": pairs}:
                return dict(self.unpack(pairs))
            case {"$set": items}:
                return set(self.unpack(items))
            case {"$space": encoded}:
                return decode_space(encoded)
            case dict():
                return {key: self.unpack(item) for key, item in value.items()}
            case list() | tuple():
                return type(value)(map(self.unpack, value))
        return value

    def _build(self, index: int, entry: dict[str, Any]) -> Any:
        torch = self.torch
        match entry["kind"]:
            case "module":
                module: Any = object.__new__(self._class(entry["home"], entry["name"]))
                self._built[index] = module
                vars(module).update(vars(torch.nn.Module()) | self.unpack(entry["state"]))
                return module
            case "tensor" | "parameter" as kind:
                memory = self.unpack(entry["memory"])
                whole = memory.new_empty(0, dtype=self._constants[entry["dtype"]]).set_(
                    memory.untyped_storage()
                )
                tensor = whole.as_strided(*entry["view"]).detach()
                if kind == "parameter":
                    return torch.nn.Parameter(tensor, entry["requires_grad"])
                return tensor.requires_grad_(entry["requires_grad"])
            case "memory":
                return torch.tensor(entry["bytes"], device=self._device(entry["device"]))
            case "device":
                return self._device(entry["name"])
            case "size":
                return torch.Size(entry["sizes"])
            case "weak":
                return weakref.ref(self.unpack(entry["tensor"]))
        return self._constants[entry["name"]]

    def _device(self, name: str) -> Any:
        """What was trained on a GPU can be run without one."""
        device = self.torch.device(name)
        present = (device.index or 0) < self.torch.get_device_module(device).device_count()
        return device if present else self.torch.device("cpu")

    def _class(self, home: str | None, name: str) -> type:
        """From the same module. A script's or a file's may have moved, so any one outside torch will do."""
        may_move = home in (None, "__main__") or str(home).startswith(FILE_MODULE)
        home = home or self.owner.__module__
        named = [cls for cls in self._classes if cls.__qualname__ == name]
        found = [cls for cls in named if cls.__module__ == home]
        if not found and may_move:
            found = [cls for cls in named if not cls.__module__.startswith("torch.")]
        if len({cls.__module__ for cls in found}) != 1:
            raise SenseGymError(
                f"the policy needs the torch class {name} of {home}: import or define it before loading"
            )
        return found[-1]  # A notebook may have defined it more than once.


def unpack(attributes: dict[str, Any], entries: list[dict[str, Any]], owner: type) -> dict[str, Any]:
    """Undo `pack`, for a scheduler of the class `owner`."""
    return _Unpacker(entries, owner).unpack(attributes)
