"""The training step with fixed shapes, which a GPU replays as CUDA graphs."""
