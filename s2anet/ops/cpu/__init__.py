"""CPU-only operators and memory allocation."""
