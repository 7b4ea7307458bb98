"""Ways to look inside a model: the logit lens, attention, direct effects, probes and routing."""
