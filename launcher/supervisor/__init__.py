"""Starts a deployment, keeps it serving, changes it and stops it. It works like a Kubernetes controller.

Read reconciler.py first: it defines the desired and the actual state, and the pure function that picks the next
actions. supervisor.py runs those actions on the services (services.py), which are the routers and the instances.
changes.py runs `apply`, `restart` and `scale`, by setting the desired states that rolling_update.py plans. Whatever
differs between the built-in engine and vLLM is in backends.py.
"""
