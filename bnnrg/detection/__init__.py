"""From pixels to islands of emission. Nothing here needs JAX."""
