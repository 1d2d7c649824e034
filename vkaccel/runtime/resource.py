"""Closing, as Device, Program and Tensor all do it."""

from typing import Any, Generic, Self, TypeVar

from vkaccel.errors import InputError

State = TypeVar("State")


class Resource(Generic[State]):
    """Closing only drops a reference. Jobs and other threads that still use the state hold their own."""

    def __init__(self, state: State) -> None:
        self._state: State | None = state

    @property
    def closed(self) -> bool:
        return self._state is None

    def close(self) -> None:
        self._state = None

    def _open_state(self) -> State:
        state = self._state
        if state is None:
            raise InputError(f"this {type(self).__name__} is closed; make a new one")
        return state

    def __reduce__(self) -> tuple[Any, ...]:
        advice = "send .numpy()" if hasattr(self, "numpy") else "open one there"
        raise InputError(f"a {type(self).__name__} cannot be pickled for another process; {advice}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
