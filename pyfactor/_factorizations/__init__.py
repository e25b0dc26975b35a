"""The public functions: each validates its arguments and plans a call of a rule."""
