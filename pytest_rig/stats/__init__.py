"""Statistics as pure functions: intervals for speed ratios, growth and trends."""
