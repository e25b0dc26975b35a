"""Forward routes, built from a backend's kernels, and the choice among them."""
