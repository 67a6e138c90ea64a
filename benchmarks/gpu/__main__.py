"""Train on one GPU beside TRL, print the table of targets, and exit 1 if one is missed or a side fails."""

import argparse
import shutil
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import msgspec

from benchmarks.gpu import table
from benchmarks.gpu.aios_side import AiosJob
from benchmarks.gpu.commands import CommandFailed, Commands
from benchmarks.gpu.environment import set_environment
from benchmarks.gpu.machine import Machine, find_machine
from benchmarks.gpu.results import Result, Results
from benchmarks.gpu.trl_side import TrlJob
from benchmarks.gpu.workloads import AIOS, BEST, SIDES, TITLES, WORKLOADS, Workload, tiny
from benchmarks.inputs import CONVERSATIONS
from benchmarks.measure import RESULTS


def parse_options() -> argparse.Namespace:
    def path(text: str) -> Path:
        return Path(text).absolute()

    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="WORKLOAD[:SIDE]", help=f"of {list(WORKLOADS)} and {list(SIDES)}")
    add("--tiny", action="store_true", help="rehearse on tiny models, with or without a GPU")
    add("--source", type=path, default=CONVERSATIONS, help='a JSONL file of {"messages": [...]}')
    add("--folder", type=path, default=RESULTS / "gpu", help="for models, checkpoints and compiled code")
    add("--output", type=path, help="for results.json, the log and the traces; by default --folder")
    add("--resume", action="store_true", help="keep in results.json the sides that do not run now")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting of aios's job")
    add("--timeout", type=float, default=480, metavar="SECONDS", help="for each process")
    options = parser.parse_args()
    options.output = options.output or options.folder
    options.sides = {}
    for name, _, side in (text.partition(":") for text in options.names or WORKLOADS):
        if name not in WORKLOADS or side not in ("", *SIDES):
            parser.error(f"the workloads are {', '.join(WORKLOADS)}, and the sides are {', '.join(SIDES)}")
        options.sides.setdefault(name, []).extend([side] if side else WORKLOADS[name].sides)
    if not options.source.is_file():
        parser.error(f"there is no {options.source}; name a file of conversations with --source")
    return options


@contextmanager
def emptied(folder: Path) -> Iterator[Path]:
    """Remove `folder` afterwards, and also before, since a killed command may have filled the disk."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def measure(
    name: str, workload: Workload, options: argparse.Namespace, machine: Machine, commands: Commands
) -> Iterator[tuple[str, Result]]:
    """Yield each chosen side of a workload as soon as it has run, or has failed."""
    # These import torch and transformers, which a mistyped option should not wait for.
    from benchmarks.gpu.corpus import load_corpus
    from benchmarks.gpu.weights import write_model

    with emptied(options.folder / "workload") as folder:
        model, conversations = folder / "model", folder / "conversations.jsonl"

        @cache
        def job() -> AiosJob:
            corpus = load_corpus(options.source, workload.model.vocabulary)
            corpus.write(conversations, workload)
            write_model(model, workload.model, corpus.tokenizer)
            return AiosJob(workload, folder, model, conversations, options.set, commands)

        for side in options.sides[name]:
            print(f"{workload.title}: {TITLES[side]}")
            result, started = Result(str(machine)), time.monotonic()
            try:
                if side == AIOS:
                    job().measure(result, options.output / f"{name}.json.gz")
                else:
                    peer = TrlJob(workload, folder, model, job().sequences, machine.gpu_bytes, commands)
                    (peer.measure_best if side == BEST else peer.measure_defaults)(result)
            except CommandFailed as failure:
                result.failure = str(failure)
            except Exception:  # A GPU is too scarce to lose the other sides to any one fault.
                result.failure = traceback.format_exc()
            print(f"{table.describe(result)}\n  That took {time.monotonic() - started:,.0f} s.\n")
            yield side, result


def main() -> None:
    options = parse_options()
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    set_environment(options.folder)
    options.output.mkdir(parents=True, exist_ok=True)
    commands = Commands(options.output / "commands.log", options.timeout)
    stored = options.output / ("tiny.json" if options.tiny else "results.json")
    results: Results = {}
    if not options.resume:
        commands.log.unlink(missing_ok=True)
    elif stored.exists():
        results = msgspec.json.decode(stored.read_bytes(), type=Results)

    machine = find_machine(commands)
    print(f"{machine}; {shutil.disk_usage(options.output).free / 2**30:.0f} GiB of disk free\n")
    if not machine.gpu_bytes and not options.tiny:
        sys.exit("torch finds no GPU. Add --tiny to rehearse on a CPU.")
    workloads = {name: tiny(workload) if options.tiny else workload for name, workload in WORKLOADS.items()}
    try:
        for name in options.sides:
            for side, result in measure(name, workloads[name], options, machine, commands):
                results.setdefault(name, {})[side] = result
                stored.write_bytes(msgspec.json.encode(results))
    finally:
        print(table.tables(workloads, results, options.tiny))
    sys.exit(not table.passed(workloads, results, options.tiny))


if __name__ == "__main__":
    main()
