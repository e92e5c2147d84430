"""What `disagg accuracy` and `disagg bench` share: a server to ask, a client, its counters, and files in and out."""
