import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from .catalog import ROOT, CheckFailed, load
from .trial import check, copy_of, run_tests


def choose(parser):
    mutations, names = load(), set(parser.parse_args().names)
    known = {name for each in mutations for name in (each.group, each.invariant)}
    if unknown := names - known - {each.test_name for each in mutations}:
        parser.error(f"no {', '.join(sorted(unknown))}; choose from {', '.join(sorted(known))}")
    return [m for m in mutations if not names or names & {m.group, m.invariant, m.test_name}]


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.mutations",
        description="Remove each guard in a copy of the project, and require its test to fail.",
    )
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help="a group, an invariant or a test (default: all)"
    )
    mutations = choose(parser)

    # Every trial starts from one snapshot, so an edit during the run changes nothing.
    with copy_of(ROOT) as snapshot, ThreadPoolExecutor(2) as pool:
        tests = sorted({each.test for each in mutations})
        halves = pool.map(partial(run_tests, snapshot), filter(None, [tests[::2], tests[1::2]]))
        unmutated = [record for half in halves for record in half]

        def trial(mutation):
            try:
                return True, check(mutation, snapshot, unmutated)[:60]
            except CheckFailed as problem:
                return False, str(problem)

        total = 0
        for each, (caught, why) in zip(mutations, pool.map(trial, mutations), strict=True):
            total += caught
            verdict = "caught" if caught else "FAILED"
            print(f"{verdict}  {each.invariant:18} {each.test_name}: {why}", flush=True)
    print(f"{total} of {len(mutations)} mutations caught")
    return int(total < len(mutations))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except CheckFailed as problem:
        sys.exit(str(problem))
