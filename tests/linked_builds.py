"""Two builds that differ in one library, a link `current` to one of them, and wrappers that follow the link."""

from faults import copied_bin

WRAPPERS = {
    "exec": 'exec {root}/current/{name} "$@"',
    "resolved": 'exec "$(readlink -f {root}/current)/{name}" "$@"',
    "relative": 'cd {root}/current && LD_LIBRARY_PATH=. exec ./{name} "$@"',
}


def linked_builds(root, wrapper="exec"):
    """Makes `old`, `new`, `current` (which leads to `old`) and `bin` in `root`, and returns `bin`."""
    copied_bin(root / "old")
    copied_bin(root / "new", ("libllama.", lambda data: data + b"\0"))
    (root / "current").symlink_to("old")
    (root / "bin").mkdir()
    for name in ("llama-server", "ggml-rpc-server"):
        (root / "bin" / name).write_text(f"#!/bin/sh\n{WRAPPERS[wrapper].format(root=root, name=name)}\n")
        (root / "bin" / name).chmod(0o755)
    return root / "bin"


def move_link(root):
    (root / "current").unlink()
    (root / "current").symlink_to("new")
