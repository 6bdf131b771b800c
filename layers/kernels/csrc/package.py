"""The compiled kernels of scanfold, one library per instruction set. Installed as `_scanfold_native`."""
