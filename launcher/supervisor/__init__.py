"""Starts a deployment, keeps it serving, changes it and ends it.

deployment.py   the order of start-up and shutdown
reconciler.py   desired and actual state, and the pure function that picks the next actions
supervisor.py   the loop that carries those actions out
services.py     what it acts on: the life cycle of any service
routers.py      the routers, and the port that they share
instances.py    the instances, of either engine
links.py        the KV links, as the router reports them
target.py       what a deployment should run, and what each option's change needs
rollout.py      the desired states that lead to a target, step by step
replanning.py   where instances go after a change of counts or the loss of a node
changes.py      the queue of changes: it plans each, takes its steps, and goes back if one fails
autoscaling.py  the autoscaler's policy
autoscaler.py   the loop that feeds that policy, and queues its changes
actor_group.py  the Ray actors behind one service
control.py      the HTTP endpoint behind `status`, `apply`, `restart` and `scale`
record.py       the state file, and the client of that endpoint; it imports no Ray, so those commands stay quick
progress.py     the launcher's own log
logs.py         reading the logs as they grow
"""
