"""Other libraries' APIs on our kernels."""
