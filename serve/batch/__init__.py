"""OpenAI's Batch format: a file of requests, answered by the server's routes without a socket."""
