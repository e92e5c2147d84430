"""The messages and commands that the engine core has produced, until its leader delivers them."""

from collections import defaultdict

from disagg.settings import Address
from kv_transfer.messages import ConnectorCommand, Message


class Outbox:
    """Connections to routers and to other engines are identified by name."""

    def __init__(self) -> None:
        self.messages: defaultdict[str, list[Message]] = defaultdict(list)  # by connection
        self.to_connectors: list[ConnectorCommand] = []  # for every rank, before any later step plan
        self.to_call: list[tuple[str, Address]] = []  # connections to open; messages may be queued for them at once
        self.to_close: list[str] = []

    def send(self, connection: str, message: Message) -> None:
        self.messages[connection].append(message)

    def take_commands(self) -> list[ConnectorCommand]:
        commands = self.to_connectors.copy()
        self.to_connectors.clear()
        return commands

    def take_messages(self) -> dict[str, list[Message]]:
        messages, self.messages = self.messages, defaultdict(list)
        return messages
