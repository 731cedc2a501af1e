"""The Python side of `lockstep train`: it exports models and reads tables, before any rank trains."""
