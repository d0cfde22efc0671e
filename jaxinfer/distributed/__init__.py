"""Ranks in processes of their own. Node 0 schedules, and tells each worker every step."""
