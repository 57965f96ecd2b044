"""Round-robin majority voting: a team of quantized language models generates texts in turns, and votes.

>>> import rrmaj
>>> rrmaj.ask("What is 17 * 23?", model="smollm2-360m").answer
>>> rrmaj.sweep("openai/gsm8k", output="runs/gsm8k", limit=50, k=[30, 100]).to_pandas()

Keywords have the names, values and defaults of the `rrmaj` program's flags. A `Lab` keeps its models loaded.
"""

from ._grading import Grade, grade
from ._lab import Lab, ask, sweep
from ._options import AskOptions, ChatOptions, GridOptions, LabOptions, SweepOptions
from ._protocol import TokenProtocol, TrajectoryBuilder, token_protocol
from ._results import AnswerGroup, ChatResponse, Choice, Delta, Outcome, Rival, Trajectory, Turn, Verdict
from ._rrmaj import __version__
from ._run import Run, load_run, merge_runs
from ._table import Table
from .errors import (
    ConflictError,
    DeviceError,
    InsufficientMemoryError,
    InternalError,
    InvalidArgumentError,
    InvalidDataError,
    IoError,
    NetworkError,
    NotFoundError,
    PermissionDeniedError,
    ProtocolError,
    RrmajError,
    RrmajWarning,
    UnsupportedError,
)

__all__ = [
    "AnswerGroup",
    "AskOptions",
    "ChatOptions",
    "ChatResponse",
    "Choice",
    "ConflictError",
    "Delta",
    "DeviceError",
    "Grade",
    "GridOptions",
    "InsufficientMemoryError",
    "InternalError",
    "InvalidArgumentError",
    "InvalidDataError",
    "IoError",
    "Lab",
    "LabOptions",
    "NetworkError",
    "NotFoundError",
    "Outcome",
    "PermissionDeniedError",
    "ProtocolError",
    "Rival",
    "RrmajError",
    "RrmajWarning",
    "Run",
    "SweepOptions",
    "Table",
    "TokenProtocol",
    "Trajectory",
    "TrajectoryBuilder",
    "Turn",
    "UnsupportedError",
    "Verdict",
    "__version__",
    "ask",
    "grade",
    "load_run",
    "merge_runs",
    "sweep",
    "token_protocol",
]
