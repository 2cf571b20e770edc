"""`potluck codeparrot humaneval`."""

import importlib.util
import math
import os
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec
from tqdm import tqdm

from potluck import UsageError
from potluck.commands import atomically, rows_of, unused_path
from potluck.recipes.codeparrot.arguments import HumanEvalArguments
from potluck.recipes.codeparrot.sandbox import Sandbox

Problem = dict[str, Any]
_KS = (1, 10, 100)


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold one that passes."""
    if not 0 < k <= samples:
        raise ValueError(f"pass@{k} cannot be estimated from {samples} samples")
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def problems() -> list[Problem]:
    if not ((package := importlib.util.find_spec("human_eval")) and package.origin):
        raise UsageError("the problems come with the package human-eval: install Potluck with its extra, humaneval")
    path = Path(package.origin).parent / "data" / "HumanEval.jsonl.gz"
    return [row for _, row in rows_of(path, "utf-8", lambda _: True)]


def _writer(args: HumanEvalArguments, chosen: list[Problem]) -> Callable[[Problem], list[str]]:
    """For what follows a problem's stripped prompt."""
    if args.completions == "model":
        from potluck.recipes.codeparrot.generation import Writer  # the other two do without torch

        writer = Writer(args, [problem["prompt"].strip() for problem in chosen])
        return lambda problem: writer.completions(problem["prompt"].strip())
    return lambda problem: ["\n" + problem["canonical_solution"] * (args.completions == "canonical")]


def _outcomes(args: HumanEvalArguments, sandbox: Sandbox) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    chosen = problems()[: args.num_tasks]
    write = _writer(args, chosen)
    pool = ThreadPoolExecutor(args.num_workers or os.cpu_count())
    try:
        for problem in tqdm(chosen, unit="problem", disable=None, leave=False):
            completions, tests = write(problem), f"\n\n{problem['test']}\n\ncheck({problem['entry_point']})\n"
            runs = {
                text: pool.submit(sandbox.passes, problem["prompt"].strip() + text + tests) for text in set(completions)
            }
            yield problem["task_id"], [{"completion": text, "passed": runs[text].result()} for text in completions]
    finally:
        pool.shutdown(cancel_futures=True)


def humaneval(args: HumanEvalArguments) -> None:
    path = unused_path("output_file", args.output_file)
    sandbox = Sandbox(args.timeout, args.memory_limit * 2**20)
    outcomes = dict(_outcomes(args, sandbox))
    passed, samples = (
        [sum(each["passed"] for each in some) for some in outcomes.values()],
        len(next(iter(outcomes.values()))),
    )
    figures = {
        f"pass@{k}": statistics.fmean(pass_at_k(samples, count, k) for count in passed) for k in _KS if k <= samples
    }
    print(f"{sum(passed):,} of {samples * len(passed):,} completions pass, for {len(passed)} problems")
    print(", ".join(f"{name} {value:.2%}" for name, value in figures.items()))
    with atomically(path) as file:
        file.write(msgspec.json.format(msgspec.json.encode(figures | {"problems": outcomes})))
