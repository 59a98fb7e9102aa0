"""The command's entry point."""

import click

from gpupool.cli.doctor import doctor
from gpupool.cli.pools import reload, status
from gpupool.cli.run import run


@click.group(commands=[run, doctor, status, reload], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="gpupool")
def main() -> None:
    """Run jobs on gpupool, a worker pool for GPU models, and look after its pools.

    `gpupool COMMAND --help` explains each command.
    """
