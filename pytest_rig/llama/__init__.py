"""All knowledge of llama.cpp: flags and their merging, logs, the HTTP client and its tools."""
