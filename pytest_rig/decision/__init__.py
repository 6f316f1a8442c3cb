"""From findings to verdicts, as pure functions: of a test, a gate, a rig and a release."""
