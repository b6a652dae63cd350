"""The offline GPU test bundle that tools/check_gpu.py prepares."""
