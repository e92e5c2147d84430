"""Decides what each step computes, and tracks hand-offs. Plain Python, with no tensors."""
