"""What runs inside Ray's worker processes. The launcher imports these too, so torch is imported only in methods."""
