"""Configuration, the command line, Ray actors, supervision, and the checks that run against a deployment."""
