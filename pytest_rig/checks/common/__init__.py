"""What the checks of every subject share: prompts, conversations, greedy answers and comparisons."""
