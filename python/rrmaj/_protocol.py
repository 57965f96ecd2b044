"""Token-level protocols written as `async def`, and the driver that resumes their coroutines."""

from __future__ import annotations

import functools
import inspect
import itertools
import operator
import random
import sys
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias, TypeVar

from .errors import InvalidArgumentError, ProtocolError

TokenProtocol: TypeAlias = Callable[["TrajectoryBuilder"], Coroutine[Any, Any, object]]
"""An `async def` that generates one trajectory. Its further parameters are its settings."""

_Function = TypeVar("_Function", bound=Callable[..., Coroutine[Any, Any, object]])
_DECLARATION_ATTRIBUTE = "_rrmaj_declaration"
_FOREIGN_AWAIT_HINT = (
    "a protocol runs outside any event loop, and may await only `generate_turn` and `generate_pooled` of its own "
    "trajectory, one at a time"
)


@dataclass(frozen=True)
class _Declaration:
    name: str | None = None
    uses_k: bool = True
    uses_pooling: bool = False


def token_protocol(
    *, name: str | None = None, uses_k: bool = True, uses_pooling: bool = False
) -> Callable[[_Function], _Function]:
    """Declares the properties of a protocol. An `async def` without this decorator has the defaults.

    Args:
        name: The name in results and run directories. Defaults to the function's name.
        uses_k: The protocol reads `TrajectoryBuilder.k`, and has one cell per value of `k`.
        uses_pooling: The protocol calls `TrajectoryBuilder.generate_pooled`, and has one cell per value of `pool`.
    """

    def decorate(function: _Function) -> _Function:
        setattr(function, _DECLARATION_ATTRIBUTE, _Declaration(name, uses_k, uses_pooling))
        return function

    return decorate


class TrajectoryBuilder:
    """The shared text of one trajectory, which a protocol extends turn by turn.

    To resume reproducibly, a protocol must keep no state between calls, and take all randomness from `rng` or `seed`.
    """

    def __init__(
        self, spec: ProtocolSpec, agent_count: int, turn_order: list[int], k: int | None, seed: int
    ) -> None:
        self.agent_count = agent_count
        self.turn_order = tuple(turn_order)
        """One cycle of speakers under the `order` option, without the scripted agents that pass."""
        self.seed = seed
        """Unique to the run's seed, the question and the trajectory index."""
        self.text = ""
        """The text generated so far."""
        self.remaining_tokens = 0
        """The number of tokens left before `max_tokens`."""
        self.is_finished = False
        """Whether a stop token was sampled or `max_tokens` was reached. Generating then has no effect."""
        self._spec = spec
        self._k = k
        self._is_closed = False
        self._pending_request: _GenerationRequest | None = None

    @property
    def k(self) -> int:
        """The cell's K."""
        if self._k is None:
            raise ProtocolError("reading `k` requires `uses_k=True` in @rrmaj.token_protocol")
        return self._k

    @functools.cached_property
    def rng(self) -> random.Random:
        """A generator seeded with `seed`, for the protocol's own random choices."""
        return random.Random(self.seed)

    def iter_speakers(self) -> Iterator[int]:
        """Cycles through `turn_order` until the trajectory is finished."""
        self._check_open()
        return itertools.takewhile(lambda _: not self.is_finished, itertools.cycle(self.turn_order))

    def generate_turn(self, speaker: int, max_tokens: int) -> Awaitable[str]:
        """Has agent `speaker` generate up to `max_tokens` tokens. Awaiting the result returns the new text."""
        return self._create_request(_convert_count("speaker", speaker), max_tokens)

    def generate_pooled(self, max_tokens: int) -> Awaitable[str]:
        """Like `generate_turn`, but samples from the agents' distributions as pooled by the cell's `pool`."""
        if not self._spec.uses_pooling:
            raise ProtocolError("`generate_pooled` requires @rrmaj.token_protocol(uses_pooling=True)")
        return self._create_request(None, max_tokens)

    def __repr__(self) -> str:
        return f"<TrajectoryBuilder of {self._spec.name}: text={self.text!r}, is_finished={self.is_finished}>"

    def _create_request(self, speaker: int | None, max_tokens: int) -> _GenerationRequest:
        self._check_open()
        self._check_no_pending_request()
        self._pending_request = _GenerationRequest(self, speaker, _convert_count("max_tokens", max_tokens))
        return self._pending_request

    def _check_open(self) -> None:
        if self._is_closed:
            raise ProtocolError(
                "this trajectory has ended; a TrajectoryBuilder is valid only in the protocol call that received it"
            )

    def _check_no_pending_request(self) -> None:
        if self._pending_request is not None:
            raise ProtocolError(
                f"protocol {self._spec.name!r} did not await a `generate_turn` or `generate_pooled` call; "
                "await each one before the next"
            )


def _convert_count(parameter: str, value: int) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"`{parameter}` must be an int, got {type(value).__name__}")
    if value < 0:
        raise ProtocolError(f"`{parameter}` must not be negative, got {value}")
    return min(operator.index(value), sys.maxsize)


@dataclass(eq=False, repr=False)
class _GenerationRequest:
    builder: TrajectoryBuilder
    speaker: int | None
    max_tokens: int

    def __await__(self) -> Generator[_GenerationRequest, None, str]:
        self.builder._check_open()
        start = len(self.builder.text)
        yield self
        return self.builder.text[start:]

    def __repr__(self) -> str:
        return "a request that is already complete or belongs to another trajectory"


@dataclass(frozen=True)
class ProtocolSpec:
    """What the extension module needs to know of a protocol."""

    index: int
    """In `ProtocolDriver._protocols`."""
    name: str
    settings: dict[str, str]
    uses_k: bool
    uses_pooling: bool


class ProtocolDriver:
    """Owns the coroutines of one call. The extension module calls the `*_trajectory` methods."""

    def __init__(self) -> None:
        self._protocols: list[tuple[ProtocolSpec, TokenProtocol]] = []
        self._trajectories: dict[int, tuple[TrajectoryBuilder, Coroutine[Any, Any, object]]] = {}

    def register_protocol(self, protocol: Any) -> ProtocolSpec:
        if not inspect.iscoroutinefunction(protocol):
            raise TypeError(f"`protocol` must be a name or an `async def` function, got {protocol!r}")
        function = protocol.func if isinstance(protocol, functools.partial) else protocol
        declaration: _Declaration = getattr(function, _DECLARATION_ATTRIBUTE, _Declaration())
        name = declaration.name or function.__name__
        settings = _read_settings(protocol, name)
        for other_spec, other in self._protocols:
            if (other_spec.name, other_spec.settings) == (name, settings) and other != protocol:
                raise InvalidArgumentError(
                    f"`protocol` has two functions named {name!r} with the same settings; rename one"
                )
        spec = ProtocolSpec(
            len(self._protocols), name, settings, declaration.uses_k, declaration.uses_pooling
        )
        self._protocols.append((spec, protocol))
        return spec

    def start_trajectory(
        self,
        trajectory_id: int,
        index: int,
        agent_count: int,
        turn_order: list[int],
        k: int | None,
        seed: int,
    ) -> None:
        spec, protocol = self._protocols[index]
        builder = TrajectoryBuilder(spec, agent_count, turn_order, k, seed)
        self._trajectories[trajectory_id] = builder, protocol(builder)

    def resume_trajectory(
        self,
        trajectory_id: int,
        text: str,
        remaining_tokens: int,
        is_finished: bool,
        error_message: str | None,
    ) -> tuple[int | None, int] | None:
        """Runs the coroutine up to its next request, which is returned. `None` if the coroutine has returned."""
        builder, coroutine = self._trajectories[trajectory_id]
        builder.text, builder.remaining_tokens, builder.is_finished = text, remaining_tokens, is_finished
        builder._pending_request = None
        if error_message is not None:
            _raise_in_coroutine(coroutine, ProtocolError(error_message))
        try:
            request = coroutine.send(None)
        except StopIteration:
            builder._check_no_pending_request()
            builder._is_closed = True
            return None
        except RuntimeError as error:
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            if frame.f_globals.get("__package__") == "asyncio":
                raise ProtocolError(
                    f"protocol {builder._spec.name!r} used asyncio; {_FOREIGN_AWAIT_HINT}"
                ) from error
            raise
        if not isinstance(request, _GenerationRequest) or request is not builder._pending_request:
            message = f"protocol {builder._spec.name!r} awaited {request!r}; {_FOREIGN_AWAIT_HINT}"
            _raise_in_coroutine(coroutine, ProtocolError(message))
        return request.speaker, request.max_tokens

    def close_trajectory(self, trajectory_id: int) -> None:
        builder, coroutine = self._trajectories.pop(trajectory_id)
        builder._is_closed = builder.is_finished = True
        coroutine.close()

    def close_all_trajectories(self) -> None:
        for trajectory_id in list(self._trajectories):
            self.close_trajectory(trajectory_id)


def _read_settings(protocol: TokenProtocol, name: str) -> dict[str, str]:
    """The values of the parameters after the first. Together with the name, they identify the protocol's cells."""
    signature = inspect.signature(protocol)
    try:
        arguments = signature.bind(None)
    except TypeError as error:
        raise TypeError(
            f"protocol {name!r} must be callable with only a trajectory ({error}); "
            "give its settings as defaults or with functools.partial"
        ) from None
    if isinstance(protocol, functools.partial) and protocol.args:
        raise TypeError(f"give the settings of protocol {name!r} to functools.partial as keyword arguments")
    arguments.apply_defaults()
    named_values = list(arguments.arguments.items())[1:]
    variadic_kinds = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    values = {
        key: value for key, value in named_values if signature.parameters[key].kind not in variadic_kinds
    }
    values.update(getattr(protocol, "keywords", {}))
    for key, value in values.items():
        # The text of any other object may differ between processes, or be the same for different values.
        if not isinstance(value, str | int | float | None) and not hasattr(value, "__index__"):
            raise TypeError(
                f"setting {key!r} of protocol {name!r} must be a str, int, float, bool or None, "
                f"got {type(value).__name__}"
            )
    return {key: str(value) for key, value in values.items()}


def _raise_in_coroutine(coroutine: Coroutine[Any, Any, object], error: ProtocolError) -> NoReturn:
    """Raises `error` at the coroutine's `await`, for its traceback. The coroutine cannot suppress it."""
    try:
        coroutine.throw(error)
    except StopIteration:
        pass
    raise error
