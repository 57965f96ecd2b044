"""Sweeps a custom token-level protocol beside RRMaj and MAJ. Run it again to resume.

python python/examples/token_protocol.py [MODEL]
"""

import sys

import rrmaj


async def doubling(trajectory: rrmaj.TrajectoryBuilder, first_turn_tokens: int = 1) -> None:
    """Random speakers take turns that double in length up to K."""
    turn_tokens = first_turn_tokens
    while not trajectory.is_finished:
        speaker = trajectory.rng.choice(trajectory.turn_order)
        await trajectory.generate_turn(speaker, turn_tokens)
        turn_tokens = min(2 * turn_tokens, trajectory.k)


if __name__ == "__main__":
    run = rrmaj.sweep(
        output="runs/doubling", model=sys.argv[1:], protocol=[doubling, "rrmaj", "maj"], k=30, limit=5
    )
    print(run)
    for cell in run.cells:
        print(cell["protocol"], cell["corrupt"], cell["accuracy"])
