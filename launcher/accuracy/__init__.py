"""`disagg accuracy`: checks that a deployment answers correctly, and that decode really used transferred KV."""
