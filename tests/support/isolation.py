"""Runs a test in network and mount namespaces of its own, where it may use any port and mount a small disk."""

import functools
import os
import subprocess
import sys

import pytest

from support.runner import ROOT, needs

UNSHARE = ["unshare", "--map-root-user", "--net", "--mount", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def isolated(test):
    """Make a test start pytest again for itself alone, inside the namespaces. Its body never runs outside them."""

    @functools.wraps(test)
    def wrapper(*arguments, **fixtures):
        if sys.platform != "linux":
            pytest.skip("needs Linux namespaces")
        network = os.readlink("/proc/self/ns/net")
        if os.getenv("DESKHAND_TEST_OUTER_NETWORK", network) != network:
            return test(*arguments, **fixtures)
        needs("unshare", "ip")
        if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
            pytest.skip("needs leave to make namespaces")
        name = os.environ["PYTEST_CURRENT_TEST"].removesuffix(" (call)")
        env = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")}
        env["DESKHAND_TEST_OUTER_NETWORK"] = network
        command = [*UNSHARE, sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", name]
        done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stdout + done.stderr

    return wrapper
