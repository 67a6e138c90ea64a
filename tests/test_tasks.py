from aios_ray.tasks import after, run_directly


def test_workers_start_before_the_wait_and_work_after_it():
    events = []

    def run_tasks(*arguments):
        events.append("start")
        return run_directly(*arguments)

    results = after(lambda: events.append("wait"), run_tasks)(events.append, ["work"], 1)
    assert list(results) == [(0, None)]
    assert events == ["start", "wait", "work"]
