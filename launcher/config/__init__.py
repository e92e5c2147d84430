"""The deployment's options, and the parsing of flags and config files."""
