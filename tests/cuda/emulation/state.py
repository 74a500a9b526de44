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
    log: list | None = None
    """While it is a list, it gets the kind and the stream of each transfer, launch and wait."""
    live_bytes: int = 0
    peak_bytes: int = 0
    stand_ins: set = field(default_factory=set)
    """The libraries that NumPy has stood in for during the current test."""
    checks_syntax_only: bool = False
    """Whether NVRTC stops before it makes GPU code, which saves most of its time."""
    backwards: bool = False
    """Whether blocks and threads run last to first, which shows up a missing barrier."""
    runs_kernels: bool = True
    """Without, a launch is only counted, and new memory reads as zeros."""

    def note(self, kind, stream=None):
        if self.log is not None:
            self.log.append((kind, stream))


STATE = State()
