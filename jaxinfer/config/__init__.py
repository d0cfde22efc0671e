"""Typed settings, and where each value came from."""

from jaxinfer.config.loading import Config, Layer, file_layer, flag_layer, read_config
from jaxinfer.config.options import Options, default_options
from jaxinfer.config.schema import Settings

__all__ = [
    "Config",
    "Layer",
    "Options",
    "Settings",
    "default_options",
    "file_layer",
    "flag_layer",
    "read_config",
]
