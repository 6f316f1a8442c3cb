"""Checks of the prompt cache: conversations keep their history, and keep it to themselves."""
