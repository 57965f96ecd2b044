"""Compares round-robin written in Python with the built-in protocol, in alternating sweeps.

python benches/python_protocol.py MODEL
"""

import argparse
import statistics
import sys
import tempfile

import rrmaj


async def round_robin(trajectory: rrmaj.TrajectoryBuilder) -> None:
    for speaker in trajectory.iter_speakers():
        await trajectory.generate_turn(speaker, trajectory.k)


def run_sweep(
    lab: rrmaj.Lab, protocol: str | rrmaj.TokenProtocol, k: int, question_count: int
) -> tuple[float, list[str]]:
    """Returns the tokens per second, and the sorted texts with their turns."""
    with tempfile.TemporaryDirectory() as directory:
        run = lab.sweep(
            output=directory, protocol=protocol, k=k, corrupt=3, limit=question_count
        )
        keys = ("question_id", "trajectory", "text", "turns")
        texts = sorted(repr([row[key] for key in keys]) for row in run.trajectories)
        return run.summary["throughput"]["tokens_per_s"], texts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("-k", type=int, nargs="+", default=[1, 30])
    parser.add_argument("--questions", type=int, default=3)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--repetitions", type=int, default=3)
    arguments = parser.parse_args()
    lab = rrmaj.Lab(
        model=arguments.model, shots=0, max_tokens=arguments.max_tokens, progress=False
    )
    for k in arguments.k:
        ratios = []
        for _ in range(arguments.repetitions):
            built_in_rate, expected = run_sweep(lab, "rrmaj", k, arguments.questions)
            python_rate, actual = run_sweep(lab, round_robin, k, arguments.questions)
            if actual != expected:
                sys.exit(f"K={k}: the texts differ")
            ratios.append(python_rate / built_in_rate)
            print(
                f"K={k}: built-in {built_in_rate:.1f}, Python {python_rate:.1f} tok/s"
            )
        print(f"K={k}: same texts, median speed ratio {statistics.median(ratios):.3f}")


if __name__ == "__main__":
    main()
