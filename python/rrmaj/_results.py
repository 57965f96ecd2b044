"""The results of `ask` and `chat`, as typed views of the JSON that the program writes."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from ._table import Table, rename_chunk_column
from .errors import InvalidArgumentError

if TYPE_CHECKING:
    import pandas
    from _typeshed import DataclassInstance

_Result = TypeVar("_Result", bound="DataclassInstance")
_CELL_COLUMNS = ("label", "protocol", "k", "corrupt", "attack", "settings")


def _build_result(result_type: type[_Result], json: Mapping[str, Any], **overrides: Any) -> _Result:
    """Takes each field from `overrides` or else from `json`, whose other keys are ignored."""
    values = {**json, **overrides}
    return result_type(**{item.name: values[item.name] for item in dataclasses.fields(result_type)})


@dataclass(frozen=True)
class Turn:
    """The span `text[start:end]` of a trajectory."""

    agent: int | None
    """`None` if the span was pooled, or generated closed-book or from all contexts."""
    start: int
    end: int
    tokens: int
    text: str


@dataclass(frozen=True)
class Trajectory:
    """One generated text, or one attempt of a multi-round protocol."""

    answer: str | None
    text: str
    tokens: int
    finish: Literal["stop", "length"]
    corrupt_agents: list[int] = field(repr=False)
    turns: list[Turn] = field(repr=False)
    record: dict[str, Any] = field(repr=False)
    """Every field of the line in `trajectories.jsonl`, such as `dissent` and `transcript`."""


@dataclass(frozen=True)
class AnswerGroup:
    """The ballots cast for one answer."""

    answer: str
    voters: list[int]
    """Trajectory indices, or agent indices in a multi-round protocol."""
    share: float


@dataclass(frozen=True)
class Rival:
    """One of the conflicting answers on which the team abstained."""

    answer: str
    support: float
    agents: list[int]
    passages: list[str]


@dataclass(frozen=True)
class Verdict:
    """The vote of one cell."""

    label: str
    answer: str | None
    """`None` if the question was escalated or every voter abstained."""
    escalation: str | None
    groups: list[AnswerGroup]
    abstainers: list[int]
    tied: bool = field(repr=False)
    attempts: int = field(repr=False)
    protocol: str = field(repr=False)
    k: int | None = field(repr=False)
    corrupt: int = field(repr=False)
    attack: str | None = field(repr=False)
    settings: dict[str, str] = field(repr=False)
    rivals: list[Rival] = field(repr=False)
    trajectories: list[Trajectory] = field(repr=False)


@dataclass(frozen=True, repr=False)
class Outcome:
    """The result of one question."""

    question: dict[str, Any]
    """The fields of a line of `questions.jsonl`."""
    verdicts: list[Verdict]
    """One per cell. MAJ follows the protocols that are compared with it."""

    @property
    def answer(self) -> str | None:
        """The answer of the first verdict."""
        return self.verdicts[0].answer

    def to_pandas(self, table: Literal["verdicts", "trajectories"] = "verdicts") -> pandas.DataFrame:
        """Returns a DataFrame with one row per verdict or per trajectory."""
        if table not in ("verdicts", "trajectories"):
            raise InvalidArgumentError(f"`table` must be 'verdicts' or 'trajectories', got {table!r}")
        rows = Table()
        for verdict in self.verdicts:
            cell = {column: getattr(verdict, column) for column in _CELL_COLUMNS}
            if table == "verdicts":
                vote = dataclasses.asdict(dataclasses.replace(verdict, trajectories=[]))
                rows.append({**cell, **vote, "trajectories": len(verdict.trajectories)})
            else:
                rows += ({**cell, **rename_chunk_column(item.record)} for item in verdict.trajectories)
        return rows.to_pandas()

    def __repr__(self) -> str:
        lines = [f"<Outcome of {self.question['text']!r}"]
        for verdict in self.verdicts:
            ballots = {group.answer: len(group.voters) for group in verdict.groups}
            result = f"escalated ({verdict.escalation})" if verdict.escalation else repr(verdict.answer)
            lines.append(
                f"  {verdict.label}: {result}, ballots {ballots}, {len(verdict.abstainers)} abstained"
            )
        return "\n".join(lines) + ">"


@dataclass(frozen=True)
class Choice:
    """One response to a conversation: the winning trajectory of a vote."""

    content: str
    reasoning: str = field(repr=False)
    finish: Literal["stop", "length"]
    selection: Literal["vote", "similarity", "abstention"]
    """How the trajectory was selected."""
    winner: int | None = field(repr=False)
    """The index in `verdict.trajectories`."""
    verdict: Verdict = field(repr=False)

    @property
    def message(self) -> dict[str, str]:
        """The message to append to the conversation."""
        return {"role": "assistant", "content": self.content}


@dataclass(frozen=True)
class ChatResponse:
    """The result of `Lab.chat`."""

    choices: list[Choice]
    usage: dict[str, int]
    """`prompt_tokens` and `completion_tokens`."""
    seed: int

    @property
    def content(self) -> str:
        """The content of the first choice."""
        return self.choices[0].content

    @property
    def message(self) -> dict[str, str]:
        """The message of the first choice."""
        return self.choices[0].message


@dataclass(frozen=True)
class Delta:
    """A streamed fragment of a choice's `content` or `reasoning`."""

    choice: int
    agent: int | None
    text: str
    is_reasoning: bool
    dissent: int
    """For pooled tokens, the largest distance of an agent from the pooled distribution, in percent."""


def build_outcome(json: Mapping[str, Any], labels: list[str]) -> Outcome:
    return _build_result(Outcome, json, verdicts=list(map(_build_verdict, json["verdicts"], labels)))


def build_chat_response(json: Mapping[str, Any], labels: list[str]) -> ChatResponse:
    choices = [
        _build_result(Choice, choice, verdict=_build_verdict(choice["verdict"], label))
        for choice, label in zip(json["choices"], labels, strict=True)
    ]
    return _build_result(ChatResponse, json, choices=choices)


def _build_verdict(json: Mapping[str, Any], label: str) -> Verdict:
    return _build_result(
        Verdict,
        rename_chunk_column(json),
        label=label,
        groups=[_build_result(AnswerGroup, group) for group in json["groups"]],
        rivals=[_build_result(Rival, rival) for rival in json.get("rivals", [])],
        trajectories=[_build_trajectory(record) for record in json["trajectories"]],
    )


def _build_trajectory(record: dict[str, Any]) -> Trajectory:
    turns = [
        _build_result(Turn, turn, text=record["text"][turn["start"] : turn["end"]])
        for turn in record["turns"]
    ]
    return _build_result(Trajectory, record, turns=turns, record=record)
