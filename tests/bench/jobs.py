"""Whether whole jobs get done in real applications, started as users start them.

    python tests/bench/jobs.py [NAME...] [--agent FILE] [--show]
    python tests/bench/jobs.py NAME --base-url URL

A NAME is a job's, a program's or a half's. The halves are reported apart: "first" (job_list.py) was used while fixing,
and "held-out" (held_out_jobs.py) was written afterwards. That one is not in CI, and also needs the Debian packages
git-gui, gnumeric and sqlitebrowser.

Each job gets a new desktop with no accessibility variables. A scripted model makes its calls through the real agent.py,
under --yes, and gives up at the first that fails. Questions are answered with yes, and counted. The verdict comes from
the saved file or from the server's record:

done                            It is as the task asked.
failed and said so              It is not, and a call or the run failed.
wrong while reporting success   It is not, though every call succeeded.

With --base-url the model at that address does the job, on this terminal. That is how a job is written: add it to the
list with no calls, be the model yourself, knowing only what the requests show, and then keep the calls that you made.
Without it, all runs in a network namespace that has nothing but loopback.
"""

import argparse
import os
import subprocess
import sys
from collections import Counter

from common import AGENT, conditions, go_offline, table
from held_out_jobs import HELD_OUT
from job_list import JOBS
from support.jobs import DONE, FAILED, WRONG, judge, run, staged

HALVES = {"first": JOBS, "held-out": HELD_OUT}


def play(job, options):
    with staged(job, options.base_url, options.agent) as (scene, command, where):
        status = subprocess.call(command, **where)
        print(f"{job.name}: {judge(job, scene, status)}")


def report(half, jobs, options):
    rows, verdicts = [], Counter()
    for job in jobs:
        outcome = run(job, options.agent)
        if options.show or outcome.verdict != DONE:
            print(f"{job.name}: {outcome.verdict}\n{outcome.shown}", file=sys.stderr)
        steps = sum(len(arguments.get("steps", ())) for _, arguments in job.calls)
        asked = f"{outcome.questions} of {job.questions}"
        rows.append([job.name, job.program, steps, outcome.verdict, asked, f"{outcome.seconds:.0f}"])
        verdicts[outcome.verdict] += 1
    table(["Job", "Program", "Steps", "Verdict", "Questions, of those due", "Seconds"], rows)
    counts = ", ".join(f"{verdicts[verdict]} {verdict}" for verdict in (DONE, FAILED, WRONG))
    print(f"The {half} half: {counts}. {conditions()}\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--agent", type=os.path.abspath, default=AGENT, help="another copy of agent.py")
    parser.add_argument(
        "--show", action="store_true", help="print what the terminal showed, even of a job that is done"
    )
    parser.add_argument("--base-url", metavar="URL", help="have this model do one job")
    options = parser.parse_args()
    names = set(options.names or HALVES)
    chosen = {half: [job for job in jobs if {half, job.name, job.program} & names] for half, jobs in HALVES.items()}
    jobs = [job for half in chosen.values() for job in half]
    if not jobs or (options.base_url and len(jobs) > 1):
        parser.error(f"name one of: {', '.join(job.name for job in JOBS + HELD_OUT)}")
    if options.base_url:
        return play(jobs[0], options)
    go_offline()
    for half in filter(chosen.get, chosen):
        report(half, chosen[half], options)


if __name__ == "__main__":
    main()
