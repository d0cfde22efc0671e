"""Function calling on a real model, through the server and the official clients."""
