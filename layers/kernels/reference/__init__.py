"""Every kernel in plain JAX: its definition, its fallback and its derivative."""
