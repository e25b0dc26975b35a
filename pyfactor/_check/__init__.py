"""`pyfactor check`: a self-test that needs nothing but the base dependencies."""
