"""From a prompt to the engine's request, and from its events to a reply."""
