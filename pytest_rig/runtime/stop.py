"""The end of a deployment.

If our server is killed in mid-request, an attached worker may die of SIGPIPE.
"""

from __future__ import annotations

import contextlib

from pytest_rig.agent.threads import side_by_side
from pytest_rig.hosts.processes import Process
from pytest_rig.runtime.deployment import Deployment


def stop(deployment: Deployment, *, politely: bool = False) -> None:
    """End a deployment's processes and its forward. `politely` gives the server time to exit before it is killed."""
    deployment.stopped = True
    deployment.client.abandoned = True
    if deployment.server:  # it goes first, since it would hang on a worker that left before it
        deployment.server.stop(deployment.launch.rig.timeouts.stop if politely else 0)
    side_by_side(Process.stop, deployment.workers)
    if deployment.forward:
        with contextlib.suppress(OSError):
            deployment.forward.close()
        deployment.forward = None
