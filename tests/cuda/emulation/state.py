"""What the pretend GPUs have been asked to do."""

from dataclasses import dataclass, field


class NotModelled(BaseException):
    """The emulation cannot do this. Not an Exception, so that no code under test swallows it."""


@dataclass
class State:
    installed: bool = False
    device: int = 0
    launches: list = field(default_factory=list)
    """The kernel's name, the current device and the stream of each launch."""
    waits: int = 0
    """Downloads and synchronisations."""
    backwards: bool = False
    """Whether blocks and threads run last to first, which shows up a missing barrier."""


STATE = State()
