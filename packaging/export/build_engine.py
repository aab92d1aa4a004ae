"""`python -m export.build_engine` in an install, where the exporter is `lfrt.export`."""

import runpy

if __name__ == "__main__":
    runpy.run_module("lfrt.export.build_engine", run_name="__main__")
