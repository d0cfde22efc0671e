"""OpenAI's protocols: Chat Completions, Completions, Responses, audio and Realtime."""
