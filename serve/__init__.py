"""The HTTP front. Run it as `python -m jaxinfer.serve config.toml`."""
