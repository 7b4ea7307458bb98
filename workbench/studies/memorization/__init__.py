"""How likely a model is to reproduce a text word for word."""
