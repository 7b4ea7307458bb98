"""An interpretability workbench for open-weight language models.

    import workbench as wb

    model = wb.load("HuggingFaceTB/SmolLM2-360M-Instruct")
    print(wb.diagnose(model, wb.decimal_cases()))

The public API is listed in `__init__.pyi`. Each name loads on first use, so importing this package loads no torch.
"""

import lazy_loader

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
