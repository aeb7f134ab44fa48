#!/usr/bin/env python3
"""Launch `depthcal` from this checkout, where the package's folder is `pipeline/`."""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

spec = spec_from_file_location("depthcal", Path(__file__).resolve().parent / "pipeline" / "__init__.py")
sys.modules["depthcal"] = module_from_spec(spec)
spec.loader.exec_module(sys.modules["depthcal"])

if __name__ == "__main__":
    from depthcal.commands import main

    main(prog_name="depthcal")
