"""Fronts for other libraries. Each needs its extra, and nothing else imports it."""
