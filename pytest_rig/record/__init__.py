"""run.json and history."""
