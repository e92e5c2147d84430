"""What an engine has decided to say, until its leader delivers it."""

from collections import defaultdict

from disagg.settings import Address
from kv_transfer.messages import ConnectorCommand, Message


class Outbox:
    """A connection, to a router or to another engine, is known by its name."""

    def __init__(self) -> None:
        self.messages: defaultdict[str, list[Message]] = defaultdict(list)  # by connection
        self.to_connectors: list[ConnectorCommand] = []  # these are delivered before any later step plan
        self.to_call: list[tuple[str, Address]] = []  # new connections, which take messages at once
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
