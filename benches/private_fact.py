"""Moves the first sentence of each GSM8K question into one agent's private context.

    python3 benches/private_fact.py < test.jsonl > private.jsonl

Questions whose first sentence contains no digit are dropped. Each output `id` is the
1-based input line number, so `--where 'id>80'` skips the first 80 input questions.
"""

import json
import re
import sys

AGENT_COUNT = 5


def split_question(line_number: int, row: dict[str, str]) -> dict[str, object] | None:
    """Returns the output row, or None if the question has no numeric first sentence."""
    fact, _, remainder = row["question"].partition(". ")
    if not remainder or not re.search(r"\d", fact):
        return None
    contexts = [""] * AGENT_COUNT
    contexts[line_number % AGENT_COUNT] = fact + "."
    return {
        "id": line_number,
        "question": remainder,
        "answer": row["answer"],
        "contexts": contexts,
    }


def main() -> None:
    for line_number, line in enumerate(sys.stdin, 1):
        output_row = split_question(line_number, json.loads(line))
        if output_row is not None:
            print(json.dumps(output_row))


if __name__ == "__main__":
    main()
