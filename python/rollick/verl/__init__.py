"""Adds `rollout.name=rollick` to verl, which loads this as a `verl.plugins` entry point."""

from ._registration import register

register()
