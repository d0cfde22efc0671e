"""From a name and settings to a running model, and the conversions that are kept on the way."""
