"""A second machine: a network namespace that one cable joins to this one, and nothing else."""

import subprocess
import sys
from pathlib import Path

from tests.support import need, servers

NEAR, FAR = "10.203.0.1", "10.203.0.2"


def run(*command):
    subprocess.run(list(map(str, command)), check=True)


def far_machine(stack, folder, *hidden):
    """The command that enters it. Empty disks cover the `hidden` folders."""
    holder = stack.enter_context(
        servers.running(["unshare", "--net", "--mount", "sleep", "3600"], folder / "far")
    )
    servers.wait_until(lambda: Path(f"/proc/{holder.pid}/comm").read_text() == "sleep\n", "the namespace")
    enter = ["nsenter", f"--target={holder.pid}", "--net", "--mount"]
    run("ip", "link", "add", "near", "type", "veth", "peer", "name", "far", "netns", holder.pid)
    for prefix, link, address in [([], "near", NEAR), (enter, "far", FAR)]:
        run(*prefix, "ip", "address", "add", f"{address}/24", "dev", link)
        run(*prefix, "ip", "link", "set", link, "up")
        run(*prefix, "ip", "link", "set", "lo", "up")
    for path in hidden:
        run(*enter, "mount", "-t", "tmpfs", "disk", path)
    return enter


def assert_plays(scene, folder):
    """Run the module `scene` in a new network namespace, which becomes the near machine."""
    own = ["unshare", "--net", "--mount"]
    need(
        subprocess.run([*own, "true"]).returncode == 0,
        "this test makes network namespaces: run it on Linux, as root or with user namespaces",
    )
    command = [*own, sys.executable, "-m", f"tests.launchers.{scene}", folder]
    with servers.running(command, folder / "scene.log", servers.LEAN_RAY) as playing:
        assert playing.wait() == 0, (folder / "scene.log").read_text()
