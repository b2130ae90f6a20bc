"""A bounded memo for functions of short strings."""

from collections.abc import Callable, Sized

_MAX_ENTRIES = 200_000
_MAX_KEY_LENGTH = 100


class Memo[Key: Sized, Value](dict[Key, Value]):
    """`memo[key]` is `function(key)`. A hit is a plain dict lookup, and unlike lru_cache it retains no long key."""

    def __init__(self, function: Callable[[Key], Value]) -> None:
        self._function = function

    def __missing__(self, key: Key) -> Value:
        value = self._function(key)
        if len(key) <= _MAX_KEY_LENGTH:
            if len(self) >= _MAX_ENTRIES:
                self.clear()
            self[key] = value
        return value
