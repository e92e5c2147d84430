"""How the operator's commands find a deployment and talk to it. Nothing here imports Ray."""
