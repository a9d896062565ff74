"""Rules that find bugs. To import this package registers the checks of every file in it."""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
