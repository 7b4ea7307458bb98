"""Which training examples taught a behaviour, how to suppress it, and whether it then comes back."""
