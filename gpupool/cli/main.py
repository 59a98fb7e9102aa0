"""The command's entry point."""

import click

from gpupool.cli.doctor import doctor
from gpupool.cli.pools import reload, status
from gpupool.cli.run import run


@click.group(commands=[run, doctor, status, reload])
@click.version_option(package_name="gpupool")
def main() -> None:
    """A worker pool with spawn-safe GPU initialisation."""
