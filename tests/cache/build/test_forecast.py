from aios_ray.job import load_job
from aios_ray.pipeline.plan import plan
from tests.support import chat
from tests.support.lab import chats


def test_plan_warns_of_a_source_that_will_stop_the_job(lab, capsys):
    lab.write("chat.jsonl", [*chats(5), chat("Hello?")])
    assert plan(load_job(lab.job_file("chat.jsonl")))["rows"] == 5
    assert "will probably stop the job: of about 6 samples, 1 are bad" in capsys.readouterr().err
