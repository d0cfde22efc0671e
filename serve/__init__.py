"""The HTTP server. Run it as `python -m jaxinfer.serve config.toml`."""
