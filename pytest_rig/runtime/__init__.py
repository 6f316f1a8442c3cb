"""The road of a launch: preflight, lease, boot, watch and stop. `session` walks it; `rig` is a test's view of it."""
