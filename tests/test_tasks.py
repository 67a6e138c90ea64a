from aios_ray.tasks import GatedRunner, InProcess


def test_workers_start_before_the_wait_and_work_after_it():
    events = []

    class Starting(InProcess):
        def run(self, *arguments):
            events.append("start")
            return super().run(*arguments)

    runner = GatedRunner(Starting(), lambda: events.append("wait"))
    assert list(runner.run(events.append, ["work"], 1, "tokenize")) == [(0, None)]
    assert events == ["start", "wait", "work"]
