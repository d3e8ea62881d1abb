"""One whole job in each application, started as users start it, and judged by what it saved or sent."""

import pytest
from bench.job_list import JOBS
from support.jobs import DONE, run

FIRST_JOBS = {job.program: job for job in reversed(JOBS)}
PROGRAMS = ["mousepad", "thunar", "calc", "writer", "firefox", "chromium", "tk", "gtk4", "featherpad"]


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_job_is_done_and_only_its_real_risks_are_asked_about(program):
    job = FIRST_JOBS[program]
    outcome = run(job)
    assert (outcome.verdict, outcome.questions) == (DONE, job.questions), outcome.shown
