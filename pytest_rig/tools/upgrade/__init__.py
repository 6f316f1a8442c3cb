"""From a release tag to switched production: getting builds, testing them, and switching."""
