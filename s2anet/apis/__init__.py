"""High-level APIs that the commands call: training, evaluation, prediction and export."""
