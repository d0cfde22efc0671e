"""The networks that guess a model's next tokens, behind the interface in `drafter`."""
