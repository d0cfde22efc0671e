"""Each feature against its peer or its plain baseline, through each interface."""
