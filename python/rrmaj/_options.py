"""The keyword arguments. Their defaults and range checks are the Rust library's, and `None` selects a default."""

import difflib
import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeAlias, TypedDict, TypeVar

from ._protocol import TokenProtocol
from ._rrmaj import get_keyword

StrPath: TypeAlias = str | os.PathLike[str]
Kind: TypeAlias = Literal["number", "choice", "math", "text"]
_Function = TypeVar("_Function", bound=Callable[..., Any])


class SamplingOptions(TypedDict, total=False):
    temperature: float | None
    top_p: float | None
    max_tokens: int | None
    """The maximum length of a trajectory."""
    seed: int | None
    thinking: bool | None
    """Enables thinking mode in the models that have one."""


class ProgressOptions(TypedDict, total=False):
    progress: bool | None
    """Whether to show progress bars. By default, they are shown in a terminal or a notebook."""


class LabOptions(SamplingOptions, ProgressOptions, total=False):
    """The team, its generation settings and the machine."""

    model: StrPath | Iterable[StrPath] | None
    """A GGUF file, a checkpoint, a Hub repository or a preset. Several are assigned to the agents in rotation."""
    agents: int | None
    team: StrPath | Iterable[Mapping[str, Any]] | Mapping[str, Any] | None
    """A team file, a built-in team, one dict per agent, or a dict with the keys of a team file."""
    corrupt_model: StrPath | None
    verifier: StrPath | None
    order: Literal["shuffled", "fixed"] | None
    prompt: StrPath | None
    """`"brief"`, `"long"` or a template file."""
    shots: int | None
    threads: int | None
    device: str | None
    cache_mb: int | None
    offline: bool | None


class GridOptions(TypedDict, total=False):
    """The grid. Each keyword but `m` takes one value or several."""

    protocol: str | TokenProtocol | Iterable[str | TokenProtocol] | None
    k: int | Iterable[int] | None
    """K, the tokens per turn."""
    m: int | None
    """M, the trajectories per question and cell."""
    corrupt: int | Iterable[int] | None
    attack: StrPath | Iterable[StrPath] | None
    pool: str | Iterable[str] | None
    early_stop: bool | float | str | Iterable[bool | float | str] | None
    vote: str | Iterable[str] | None


class QuestionOptions(GridOptions, total=False):
    plant: str | float | None
    """The incorrect answer that corrupt agents are given."""
    kind: Kind | None
    contexts: Iterable[str] | None
    """The private context of each agent, by agent index."""


class AskOptions(QuestionOptions, total=False):
    """The keywords of `Lab.ask`."""

    poisoned_contexts: Iterable[str] | None
    """The passages of the agents that the `passages` attack adds."""


class ChatOptions(QuestionOptions, SamplingOptions, total=False):
    """The keywords of `Lab.chat`. The grid must have one cell."""

    stop: str | Iterable[str] | None
    n: int | None
    """The number of choices."""


class SweepOptions(GridOptions, total=False):
    """The keywords of `Lab.sweep`."""

    kind: Kind | None
    where: str | Iterable[str] | None
    """Row filters, such as `"level>=4"`."""
    limit: int | None
    sample: int | None
    offset: int | None
    shard: str | tuple[int, int] | None
    question_column: str | Iterable[str] | None
    gold_column: str | None
    id_column: str | None
    options_column: str | Iterable[str] | None
    solution_column: str | None
    planted_column: str | None
    context_column: str | Iterable[str] | None
    poisoned_context_column: str | Iterable[str] | None
    decimal_mark: Literal["point", "comma"] | None
    choice_numbers: Literal["from-0", "from-1", "text"] | None


class LabAndAskOptions(LabOptions, AskOptions, total=False):
    pass


class LabAndSweepOptions(LabOptions, SweepOptions, total=False):
    pass


def check_keywords(function_name: str, options: Mapping[str, object], options_type: type) -> None:
    """Raises `TypeError` for the first key of `options` that `options_type` does not declare."""
    declared = options_type.__annotations__
    for keyword in (keyword for keyword in options if keyword not in declared):
        message = f"{function_name}() got an unexpected keyword argument {keyword!r}"
        if keyword in LabOptions.__annotations__:
            raise TypeError(f"{message}; pass it to Lab()")
        # The flag --chunk is the library's `chunks`.
        synonyms = [get_keyword(name) for name in (keyword.lower(), f"{keyword}s")]
        matches = [name for name in synonyms if name in declared] or difflib.get_close_matches(
            keyword, declared
        )
        raise TypeError(f"{message}; did you mean {matches[0]!r}?" if matches else message)


def declare_keywords(options_type: type) -> Callable[[_Function], _Function]:
    """Replaces `**options` in a function's signature with the keys of `options_type`, for `help` and completion."""

    def decorate(function: _Function) -> _Function:
        signature = inspect.signature(function)
        *parameters, _ = signature.parameters.values()
        kind = inspect.Parameter.KEYWORD_ONLY
        parameters += (inspect.Parameter(name, kind, default=None) for name in options_type.__annotations__)
        vars(function)["__signature__"] = signature.replace(parameters=parameters)
        return function

    return decorate
