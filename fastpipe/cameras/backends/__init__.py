"""Carries a plan out, with DALI or with torch."""
