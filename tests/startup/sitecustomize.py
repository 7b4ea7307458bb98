"""Every Python process that the tests start runs this first, as `conftest.py` puts its folder on PYTHONPATH."""

import gc

gc.set_threshold(200_000, 20, 100)  # importing torch and transformers otherwise spends a quarter of its time collecting
