"""Results, and the bars that their metrics must meet."""
