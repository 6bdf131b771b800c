"""The step, and all that is built on it. The public names are those of `scanfold` itself."""
