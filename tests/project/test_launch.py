"""The launcher that the cases on ranks and on devices run in."""

from tests.project import launch_cases
from tests.support.launch import Job, launch


def test_a_stuck_case_fails_with_its_stack_and_the_rest_go_on():
    jobs = tuple(Job(launch_cases.__name__, case, None) for case in ("before", "stuck", "after"))
    [before], [(outcome, report)], [after] = launch(jobs, 1, "cpu", limit=1).values()
    assert before == after == ["passed", ""]
    assert outcome == "failed" and "in wait_for_ever" in report and "in case_stuck" in report
