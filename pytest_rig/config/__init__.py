"""rigs.toml -> frozen, validated objects."""
