"""Builds in an empty folder. setuptools would reuse build/, and so install modules that have since been deleted."""

from tempfile import TemporaryDirectory

from setuptools import setup

with TemporaryDirectory() as folder:
    setup(options={"build": {"build_base": folder}})
