"""From audio to a transcript."""
