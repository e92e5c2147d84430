"""Places a deployment's ranks on GPUs or CPU cores, given a hardware inventory. Imports neither torch nor Ray."""
