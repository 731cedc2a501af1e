"""The checks of scripts/gpu_check.py. stages.py lists them, and docs/gpu.md describes them."""
