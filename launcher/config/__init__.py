"""What the user writes: the deployment's options, and the files that hold them."""
