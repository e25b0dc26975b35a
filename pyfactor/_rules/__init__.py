"""Pullbacks and pushforwards, on any backend.

A pullback returns `ā` with `dL = Re⟨ā, da⟩`. `None` stands for a zero tangent or cotangent.
"""
