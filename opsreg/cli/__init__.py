"""The command line. Exit status 0 is success, 1 a failed check or a difference, 2 bad input."""

import pkgutil
from typing import Any

import click

import opsreg

__all__ = ["main"]

COMMANDS = {
    **{name: f"lookup:{name}_command" for name in ("list", "describe", "schema")},
    **{name: f"{name}:command" for name in ("run", "check", "cases", "model", "diff")},
}
"""Where each is. Its module is imported only when it is needed."""


class _BadInput(click.ClickException):
    exit_code = 2


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        place = COMMANDS.get(cmd_name)
        return None if place is None else pkgutil.resolve_name(f"{__name__}.{place}")

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly when the reader has gone
        except (opsreg.OpError, OSError) as error:
            raise _BadInput(str(error)) from None
        except MemoryError as error:
            raise _BadInput(f"not enough memory. {error}") from None


@click.group("opsreg", cls=_Commands)
@click.version_option(opsreg.__version__)
def main() -> None:
    """Declarable tensor ops: look them up, run them, and check implementations of them."""
