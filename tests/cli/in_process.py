"""The real command in the test's own process, where starting another would prove nothing more."""

import json
import os
from unittest.mock import patch

from typer.testing import CliRunner

from aios_ray.cli.main import app


def aios(*arguments):
    """Its standard output. What `main` would print as an error is raised."""
    with patch("aios_ray.cli.common.divert_chatter"):  # It would take the test's own output away.
        done = CliRunner().invoke(app, list(map(str, arguments)), prog_name="aios", catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def as_the_only_worker():
    """A context in which `aios train` trains in this process too, as it does under `torchrun`."""
    place = {
        "RANK": "0",
        "LOCAL_RANK": "0",
        "WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "0",
    }
    return patch.dict(os.environ, TORCHELASTIC_RUN_ID="test", **place)


def aios_json(*arguments):
    return json.loads(aios(*arguments, "--json"))
