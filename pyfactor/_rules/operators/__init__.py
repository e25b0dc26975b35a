"""Truncated forms of matrices that are never formed."""
