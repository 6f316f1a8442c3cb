"""Checks of perplexity and KL divergence, through llama-perplexity."""
