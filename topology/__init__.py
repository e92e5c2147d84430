"""Inventory and wishes in, a plan out. No torch, no Ray."""
