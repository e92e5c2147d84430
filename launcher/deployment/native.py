"""Starts an instance of the built-in engine: an actor for each rank."""

from disagg.wire import Address
from launcher.actors.rank import PlainDoors, RankActor
from launcher.deployment.gpu_view import gpu_view
from launcher.deployment.team import Team, together
from topology.plan import InstancePlan


async def start_native(team: Team, instance: InstancePlan) -> tuple[Address, ...]:
    blueprint = team.site.blueprint

    async def open_rank(rank: int) -> tuple[object, str, PlainDoors]:
        visible, device = gpu_view(instance.ranks[rank], blueprint.inventory)
        env = blueprint.role_config(instance).env | {"CUDA_VISIBLE_DEVICES": visible}
        actor = await team.spawn(RankActor, instance.ranks[rank], f"rank {rank}", env)
        settings = blueprint.engine_settings(instance, rank)
        return actor, device, await team.answer(actor.open.remote(settings, rank, team.site.secret))

    weights = blueprint.config.load_format != "dummy"
    ranks, found = await together(
        [
            together(map(open_rank, range(len(instance.ranks)))),
            together(team.model_folder(node, weights=weights) for node in instance.nodes),
        ]
    )
    folders, everyone = dict(zip(instance.nodes, found, strict=True)), [doors for _, _, doors in ranks]
    await team.answers(
        actor.run.remote(blueprint.spec, folders[place.node], device, everyone)
        for place, (actor, device, _) in zip(instance.ranks, ranks, strict=True)
    )
    return tuple(control for control, _ in everyone[:: instance.tp])
