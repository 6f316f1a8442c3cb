"""Recognises an unoptimised build, against which even a candidate that has slowed down would look fast.

Any other difference in compiler options counts as part of the change.
"""

from __future__ import annotations

import posixpath

from pytest_rig.config.rig import SERVER
from pytest_rig.runtime.deployment import Deployment

_UNOPTIMISED_SYMBOLS = ["pytest_rig_quick_build", "__niter_base"]
"""The mark that provision/quick.cmake sets, and a one-line function of libstdc++ that any optimisation inlines."""


def is_unoptimised(deployment: Deployment) -> bool:
    """Whether a running server's llama.cpp is a quick build, as `builtin` is, or a Debug build."""
    identity = deployment.identities.get(SERVER)
    if identity is None:
        return False
    paths = []
    for path, digest in identity.files.items():
        holds_llama = path == identity.executable or posixpath.basename(path).startswith("libllama.")
        if holds_llama and digest:  # a file without a digest is no longer there
            paths.append(identity.places.get(path, path))
    return bool(deployment.hosts.links[identity.host].agent.symbols(paths, _UNOPTIMISED_SYMBOLS))
