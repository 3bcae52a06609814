"""An observation whose wide keys are computed only if a scheduler reads them."""

from collections.abc import Iterator, MutableMapping
from typing import Any


class LazyObservation(dict[str, Any]):
    """A dict that calls a value which is a function on its first read, and keeps the result."""

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        if callable(value):
            value = self[key] = value()
        return value

    def __iter__(self) -> Iterator[str]:
        """With a method of its own here, `dict(obs)` and `**obs` use `__getitem__` too."""
        return super().__iter__()

    # Unlike those of `dict`, these are written in terms of `__getitem__`.
    get: Any = MutableMapping.get
    items: Any = MutableMapping.items
    values: Any = MutableMapping.values
    popitem: Any = MutableMapping.popitem
    setdefault: Any = MutableMapping.setdefault
    __eq__: Any = MutableMapping.__eq__
    __ne__: Any = object.__ne__

    def pop(self, key: str, *default: Any) -> Any:
        value = super().pop(key, *default)
        return value() if callable(value) else value

    def __repr__(self) -> str:
        return repr(dict(self))

    def __or__(self, other: Any) -> Any:
        return LazyObservation([*super().items(), *dict.items(other)])

    def copy(self) -> LazyObservation:
        return self | {}
