"""The `jitdnn` command."""

from collections.abc import Sequence

import click

import jitdnn
from jitdnn.cli.bench import bench
from jitdnn.cli.dump import dump, export
from jitdnn.cli.errors import BadInputError
from jitdnn.cli.info import cache, info
from jitdnn.cli.models import commands as models
from jitdnn.cli.peers.onednn_library import NeedsPreloadError
from jitdnn.cli.tune import tune
from jitdnn.runtime.settings import check_environment

FOR_MODELS = {command.name: command for command in (models.bench, models.dump, models.export)}


class _Commands(click.Group):
    def resolve_command(
        self, context: click.Context, words: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        """An ONNX file takes other options than a layer, so it has commands of its own."""
        if words[0] in FOR_MODELS and any(word.lower().endswith(".onnx") for word in words):
            return words[0], FOR_MODELS[words[0]], words[1:]
        return super().resolve_command(context, words)


@click.group(
    cls=_Commands,
    commands=[info, bench, tune, dump, export, cache],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(jitdnn.__version__, prog_name="jitdnn")
def commands() -> None:
    """DNNL's primitives, compiled just in time for this CPU."""
    check_environment()


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. The status is 1 for a failed check and 2 for bad input."""
    try:
        return commands.main(arguments, "jitdnn", standalone_mode=False) or 0
    except NeedsPreloadError as need:
        if arguments is None:  # Only a process that is this command may be replaced.
            need.restart()
        message = str(need)
    except click.Abort:
        return 130
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return 2
    except click.ClickException as error:
        message = error.format_message()
    except (BadInputError, jitdnn.error, MemoryError, OSError) as error:
        message = str(error)
    click.echo(f"jitdnn: {' '.join(message.split())}", err=True)
    return 2
